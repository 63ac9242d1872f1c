"""Trials on a few rows, which tell whether a custom step's gradients may be averaged over virtual nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow import runtime
from virtualflow.compat.keras_models import all_layers
from virtualflow.errors import FatalError
from virtualflow.keras.decomposition import warn_of_coupling
from virtualflow.step.batch import Batch, Leaves, Source, gather, rows_of
from virtualflow.step.compiled import CompiledStep
from virtualflow.step.graphs import pairs_rows
from virtualflow.step.streams import Stream

_REPEATS = 8
_TOLERANCE = 0.02
"""Of the gradient's length. Rounding in 16 bits stays below it."""


def _gradients(step: CompiledStep, leaves: Leaves, rows: Sequence[int], key: int = 0) -> list[list[Any]]:
    return step.gradients(Batch.whole([gather(leaf, np.array(rows)) for leaf in leaves], 1), Stream((key,)))


def _length(gradients: Iterable[Any]) -> float:
    return float(tf.linalg.global_norm([tf.cast(gradient, tf.float64) for gradient in gradients]))


def check_losses_are_means(step: CompiledStep, source: Source) -> None:
    """On the same rows repeated, the gradient of a mean stays as it is or loses noise, and that of a sum grows."""
    leaves = source.sample(2)

    def lengths(times: int) -> Any:
        rows = [*range(rows_of(leaves))] * times
        return np.mean([list(map(_length, _gradients(step, leaves, rows, key))) for key in range(3)], axis=0)

    for once, repeated in zip(lengths(1), lengths(_REPEATS), strict=True):
        if repeated > 2 * once:
            message = (
                f"A gradient of the step grows {repeated / once:.1f}-fold when its rows are repeated {_REPEATS} times, "
                "so its loss seems to be a sum, or divided by a constant. A custom step needs a mean over the rows "
                "that it is given: use ops.mean, and multiply by the global batch size if you want the sum."
            )
            if np.isclose(repeated, _REPEATS * once, rtol=0.05):
                raise FatalError(message)
            runtime.current().warn("SummedLoss", message)


def check_rows_are_separate(model: keras.Model, step: CompiledStep, source: Source) -> None:
    """Warns unless the gradient of some rows is the mean of their halves'. Noise and batch statistics hide that."""
    if not step.averages_by_rows:
        return
    leaves = source.sample(4)
    rows = [index % rows_of(leaves) for index in range(4)]

    def flat(rows: Sequence[int], key: int = 0) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(each) for update in _gradients(step, leaves, rows, key) for each in update]

    whole = flat(rows)
    normalizes = any(isinstance(layer, keras.layers.BatchNormalization) for layer in all_layers(model))
    if normalizes or _length(map(tf.subtract, whole, flat(rows, key=1))):
        is_coupled = any(map(pairs_rows, step.graphs))
    else:
        halves = zip(whole, flat(rows[:2]), flat(rows[2:]), strict=True)
        is_coupled = _length(both - (left + right) / 2 for both, left, right in halves) > _TOLERANCE * _length(whole)
    if is_coupled:
        warn_of_coupling("The custom step's loss, or what it does to its gradients,", is_movable=False)
