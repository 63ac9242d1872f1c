"""The weights in a checkpoint."""

import numpy as np

from virtualflow.core.codec import Frozen, Tree


def last_trained(checkpoint: Tree) -> Tree:
    """The parts of the last call that has a model among them, or none."""
    calls = [*checkpoint["journal"]["records"], checkpoint]
    return next((call["parts"] for call in reversed(calls) if "model" in (call.get("parts") or {})), {})


def are_finite(checkpoint: Tree) -> bool:
    weights = last_trained(checkpoint).get("model", {}).get("values", ())
    trained = (weight for weight in weights if not isinstance(weight, Frozen))
    return all(np.isfinite(weight).all() for weight in trained if weight.dtype.kind not in "OSU")
