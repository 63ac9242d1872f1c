"""A step's loss, gradient norm and checksums, for the job's record, at a cost that does not grow with the model.

It runs beside the step's own functions and changes none of them, so it changes no bit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function, trace, trace_own
from virtualflow.backends.tensorflow.step.node.effects import Effects
from virtualflow.backends.tensorflow.step.node.node_scope import Update
from virtualflow.backends.tensorflow.step.packing import Packing
from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.backends.tensorflow.step.update.gradients import LARGE, summed_gradients
from virtualflow.core.task import MAX_WATCHED

SAMPLE = 1024
"""So many values of a variable, or of a vector of gradients, go into its checksum."""
WHOLE_NORM = 1 << 17
"""The norm of a longer vector is estimated."""
NORM_SAMPLE = 1 << 14

Reading = tuple[float, float, int, list[int]]
"""The loss, the gradient norm, and the checksums of the result and of each watched variable."""


@dataclass(frozen=True)
class PhaseSums:
    """What the sums of one exchange hold."""

    packing: Packing
    update: Update | None
    effects: Effects | None

    def loss(self, sums: Sums, share: float = 1) -> tf.Tensor:
        return self.effects.loss(partial(self.packing.number, sums), share) if self.effects else tf.constant(0.0)

    def gradients(self, sums: Sums) -> list[tuple[keras.Variable, Any]]:
        """As the optimizer would get them."""
        if not (update := self.update):
            return []
        tensors = self.packing.unpack(sums)[self.packing.first_gradient - (update.denominator is not None) :]
        pairs = zip(update.variables, summed_gradients(update, iter(tensors)), strict=True)
        return [(variable, gradient) for variable, gradient in pairs if gradient is not None]

    def loss_scale(self) -> tf.Tensor:
        assert self.update
        return tf.cast(self.update.optimizer.scale_loss(tf.constant(1.0)), tf.float32)


def watchable(variables: Sequence[keras.Variable], rates: Sequence[keras.Variable]) -> list[keras.Variable]:
    """From all over the model. Reading a large table may copy it."""
    small = [each for each in variables if each.dtype == "float32" and 0 < math.prod(each.shape) < LARGE]
    count = min(len(small), MAX_WATCHED - len(rates := rates[:2]))
    return [*(small[index] for index in np.linspace(0, len(small) - 1, count).astype(int)), *rates]


class StepStatistics:
    """Its functions give float32 vectors. Those of one step, joined, are a row for `read`."""

    def __init__(self, watched: Sequence[keras.Variable], phases: Sequence[PhaseSums], stages: Stages) -> None:
        self.watched = watched
        self._phases, self._stages = phases, stages
        self._starts = np.cumsum([1, *(min(SAMPLE, math.prod(variable.shape)) for variable in watched)])
        self.before = Function(trace_own(self._sample_variables, []), pure=True)
        traces = [trace(partial(self._measure, phase), phase.packing.specs) for phase in phases]
        self.of_sums = [Function(traced, pure=True) for traced in traces]
        self._heads = np.cumsum([self._starts[-1], *(traced.outputs[0].shape[0] for traced in traces)])[:-1]

    def row(self, sums: Sums) -> tf.Tensor:
        """To be traced, for a step of one phase."""
        return tf.concat([self._sample_variables(), self._measure(self._phases[0], *sums)], 0)

    def read(self, rows: np.ndarray) -> Iterator[Reading]:
        checksums = np.add.reduceat(rows.view(np.uint32), self._starts, axis=1, dtype=np.uint32)
        variables = checksums[:, :-1] * np.uint32(0x9E3779B1) >> 16
        losses, norms = rows[:, self._heads[-1]], np.hypot.reduce(rows[:, self._heads + 1], axis=1)
        return zip(losses.tolist(), norms.tolist(), checksums[:, -1].tolist(), variables.tolist(), strict=True)

    def _sample_variables(self) -> tf.Tensor:
        samples = []
        for variable in self.watched:
            with self._stages.on(self._stages.home(variable)):
                samples.append(_first(tf.reshape(variable.value, [-1])))
        return tf.concat([[0.0], *samples], 0)  # Never empty.

    def _measure(self, phase: PhaseSums, *sums: Any) -> tf.Tensor:
        halves, samples = [tf.constant(0.0)], []
        for stage, vector, start in phase.packing.gradient_runs(sums):
            with self._stages.on(stage):
                length = vector.shape[0] if vector.shape.rank == 1 else None
                multi_step = _multi_step(length - start) if length else 1
                values = tf.cast(vector[start::multi_step] if start or multi_step > 1 else vector, tf.float32)
                halves.append(tf.nn.l2_loss(values) * multi_step if multi_step > 1 else tf.nn.l2_loss(values))
                samples += [_first(values)] if length else []
        norm = tf.sqrt(2 * tf.add_n(halves))
        if phase.update:
            norm /= phase.loss_scale()
        if phase.update and phase.update.denominator is not None:
            norm = tf.math.divide_no_nan(norm, phase.packing.number(sums, phase.packing.first_gradient - 1))
        return tf.concat([tf.stack([phase.loss(list(sums)), norm]), *samples], 0)


def _first(vector: tf.Tensor) -> tf.Tensor:
    return vector[:SAMPLE] if vector.shape[0] > SAMPLE else vector


def _multi_step(length: int) -> int:
    """It has no factor in common with the length, so it meets every column of a matrix."""
    least = length // NORM_SAMPLE if length > WHOLE_NORM else 1
    return next(multi_step for multi_step in range(least, length + 2) if math.gcd(multi_step, length) == 1)
