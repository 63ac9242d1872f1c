"""Describing a layer with LoRA by a recipe, from which the export makes its entries in a weights file.

Keras saves such a layer with its adapters merged into its kernel. The merged kernel is as large as the frozen one and
changes with every step, so checkpoints do not store it.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from virtualflow.core import codec
from virtualflow.core.codec import Tree

_CLASSES = {
    name: getattr(keras.layers, name) for name in ("Dense", "EinsumDense", "Embedding", "Conv1D", "Conv2D", "Conv3D")
}
_QUANTIZATIONS = None, "int8", "int4"
_NOT_NEEDED = "activation", "_initializer", "_regularizer", "_constraint"
"""Settings that may hold the script's own code, which the export does not have."""


def recipe_for(layer: keras.Layer, indexes: Mapping[int, int]) -> Tree:
    """Returns a layer's recipe, or None unless it has LoRA and Keras alone can make it again.

    `indexes` has the place of each variable among the saved values, by the variable's id.
    """
    if type(layer) not in _CLASSES.values() or not layer.lora_enabled or layer.quantization_mode not in _QUANTIZATIONS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns of lambdas, which are left out.
            config = {key: value for key, value in layer.get_config().items() if not key.endswith(_NOT_NEEDED)}
    except (NotImplementedError, TypeError):
        return None
    config["dtype"] = keras.dtype_policies.serialize(layer.dtype_policy)
    modules = [value for path, value in codec.leaves(config) if path[-1] == "module"]
    if not all(str(module).partition(".")[0] == "keras" for module in modules) or not layer.get_build_config():
        return None
    return {
        "class": type(layer).__name__,
        "config": json.dumps([config, layer.get_build_config()], default=lambda number: number.item()),
        "variables": {variable.name: indexes[id(variable)] for variable in layer.variables},
    }


def followed(recipe: Tree, values: Sequence[Any]) -> dict[str, np.ndarray]:
    """Follows a recipe, and returns the layer's entries in a weights file."""
    config, build_config = json.loads(recipe["config"])
    rank, alpha = config.pop("lora_rank"), config.pop("lora_alpha")  # Building would forget the alpha.
    layer = _CLASSES[recipe["class"]].from_config(config)
    layer.build_from_config(build_config)
    layer.enable_lora(rank, lora_alpha=alpha)
    for variable in layer.variables:
        variable.assign(np.asarray(values[recipe["variables"][variable.name]]))
    entries: dict[str, Any] = {}
    layer.save_own_variables(entries)
    return {key: keras.ops.convert_to_numpy(value) for key, value in entries.items()}
