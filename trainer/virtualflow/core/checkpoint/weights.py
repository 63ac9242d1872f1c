"""Finding the weights in a checkpoint, whichever framework has saved them."""

import numpy as np

from virtualflow.core import codec
from virtualflow.core.codec import Tree

MODEL_PART = "model"
"""Every back end saves a model's weights in the part with this name, as arrays in a tree of its own choice."""


def last_trained(checkpoint: Tree) -> Tree:
    """Returns the parts of the last call that has saved a model, or no parts if there is no such call."""
    journal = checkpoint["journal"]
    calls = [*journal.get("states", {}).values(), *journal["records"], checkpoint]
    return next((call["parts"] for call in reversed(calls) if MODEL_PART in (call.get("parts") or {})), {})


def are_finite(checkpoint: Tree) -> bool:
    """Tells whether the last model has no NaN and no infinity. Frozen weights are not read, since they never change."""
    leaves = codec.leaves(last_trained(checkpoint).get(MODEL_PART))
    arrays = ((path, leaf) for path, leaf in leaves if isinstance(leaf, np.ndarray | np.generic))
    return all(_is_finite(path, array) for path, array in arrays if array.dtype.kind not in "OSU")


def _is_finite(path: codec.Path, array: np.ndarray | np.generic) -> bool:
    """NumPy has no bfloat16 of its own, so its bits may be saved as integers, under that name."""
    if path[-1:] == ("bfloat16",):
        return bool(np.all(np.asarray(array) & 0x7F80 != 0x7F80))
    return bool(np.isfinite(array).all())
