"""Saving a model's weights so that they can be exported to a `.weights.h5` file without the model's code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from virtualflow.backends.tensorflow.internals.keras_metrics import all_metrics
from virtualflow.backends.tensorflow.internals.keras_models import all_layers
from virtualflow.backends.tensorflow.internals.keras_saving import weights_file_groups, write_weights_file
from virtualflow.backends.tensorflow.keras.state.lora_recipes import followed, recipe_for
from virtualflow.backends.tensorflow.keras.variables import Variables, optimizers_of
from virtualflow.backends.tensorflow.step.node.effects import unique
from virtualflow.core.codec import Tree
from virtualflow.core.internals.attributes import attached

RECIPE = "recipe"


class Weights(Variables):
    """The model's part of the training state, which also says how its weights lie in a `.weights.h5` file."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__("model", unique(model.variables))
        self._model = model
        self._file: Tree = None

    def save(self) -> Tree:
        """In `weights_file`, an entry is an index into `values`, a recipe, or an array that a layer works out."""
        file = self._file or self._record()
        if all(isinstance(entry, int | dict) for group in file.values() for entry in group.values()):
            self._file = file
        return {**super().save(), "weights_file": file}

    def _record(self) -> Tree:
        model = attached(self._model, "exported_model", lambda: self._model)()
        indexes = {id(variable): index for index, variable in enumerate(self.variables)}
        recipes = [(layer, {RECIPE: recipe}) for layer in all_layers(model) if (recipe := recipe_for(layer, indexes))]
        groups = weights_file_groups(model, (*optimizers_of(model), *all_metrics(model)), recipes)

        def entry(value: Any) -> Tree:
            if id(value) in indexes:
                return indexes[id(value)]
            return value if isinstance(value, dict) else keras.ops.convert_to_numpy(value)

        return {path: {key: entry(value) for key, value in group.items()} for path, group in groups.items()}


def export_weights(parts: Mapping[str, Tree], path: Path) -> None:
    """Writes a call's saved model as a file for `model.load_weights`. The optimizer's state is left out."""
    model = parts.get("model")
    if not isinstance(model, dict) or "weights_file" not in model:
        raise ValueError(
            "The saved state holds no model of Keras's. Choose a checkpoint that was written during or after vf.fit, "
            "or export a PyTorch job to a .safetensors file."
        )
    values = model["values"]

    def arrays(entries: Tree) -> dict[str, np.ndarray]:
        if isinstance(entries.get(RECIPE), dict):
            return followed(entries[RECIPE], values)
        return {key: np.asarray(values[entry]) if isinstance(entry, int) else entry for key, entry in entries.items()}

    write_weights_file(Path(path), {name: arrays(entries) for name, entries in model["weights_file"].items()})
