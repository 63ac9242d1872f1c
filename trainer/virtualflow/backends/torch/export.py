"""Writing the weights in a checkpoint as safetensors, which needs neither PyTorch nor the model's code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from virtualflow.core.checkpoint.weights import MODEL_PART
from virtualflow.core.codec import Tree

FORMAT = 1
"""The version of the model's part of a checkpoint."""

_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def export_weights(parts: Mapping[str, Tree], path: Path) -> list[Path]:
    """Writes a file for each module in the loop's `state`, which its `load_state_dict` takes, and returns their paths.

    The first goes to `path`, and each further one beside it, with the module's name before the suffix. Tied weights are
    written under each of their names.
    """
    model, path = parts.get(MODEL_PART), Path(path)
    if not isinstance(model, dict) or "torch" not in model:
        raise ValueError(
            "The saved state holds no PyTorch model. Choose a checkpoint of a job that uses vf.epochs, or export a "
            "Keras job to a .weights.h5 file."
        )
    if model["torch"] != FORMAT:
        raise ValueError("A newer release of VirtualFlow has saved this model. Upgrade, and export it again.")
    tensors = model["tensors"]
    # With no module, `state` has had bare tensors, or only an optimizer.
    layouts = {name: layout for name, layout in model["state_dicts"].items() if layout} or {"": {n: n for n in tensors}}
    further = [path.with_suffix("." + re.sub(r"[^\w.-]+", "_", name) + path.suffix) for name in list(layouts)[1:]]
    for file, layout in zip([path, *further], layouts.values(), strict=True):
        _write(file, {key: tensors[entry] if isinstance(entry, str) else entry for key, entry in layout.items()})
    return [path, *further]


def _write(path: Path, tensors: Mapping[str, Tree]) -> None:
    """Writes the format by hand, because the library takes bfloat16 only from a framework that has the type."""
    arrays = {}
    for key, tree in tensors.items():
        kind, array = next(iter(tree.items()))
        if kind not in _TYPES:
            raise ValueError(f"{key} is a {kind} tensor, which safetensors cannot hold. Save it in the script instead.")
        arrays[key] = _TYPES[kind], np.asarray(array)
    # With the widest elements first, each tensor is aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1][1].itemsize))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, (kind, array) in arrays.items():
        header[key] = {"dtype": kind, "shape": list(array.shape), "data_offsets": [start, start + array.nbytes]}
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in arrays.values():
            file.write(array.reshape(-1).view(np.uint8).data)
