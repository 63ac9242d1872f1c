"""Measuring a step on its device, in the rows that `core.audit.step_statistics` describes.

These functions run beside the step's own and change none of them, so they change no bit of the result.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function, trace, trace_own
from virtualflow.backends.tensorflow.step.phase import Phase
from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.backends.tensorflow.step.update.gradients import LARGE
from virtualflow.core.audit.step_statistics import SAMPLE, RowReader, choose_watched, norm_stride


class StepStatistics:
    """The functions that measure a step. Their float32 results, joined in order, are a row for `reader`."""

    def __init__(
        self,
        weights: Sequence[keras.Variable],
        optimizers: Sequence[keras.Optimizer],
        phases: Sequence[Phase],
        stages: Stages,
    ) -> None:
        # Large variables are not watched, because reading a large table may copy it.
        small = [each for each in weights if each.dtype == "float32" and 0 < math.prod(each.shape) < LARGE]
        rates = [variable for each in optimizers for variable in each.variables if variable.name == "learning_rate"]
        self.watched = choose_watched(small, rates)
        self._phases, self._stages = phases, stages
        self.before = Function(trace_own(self._sample_variables, []), pure=True)
        traces = [trace(partial(self._measure, phase), phase.packing.specs) for phase in phases]
        self.of_sums = [Function(traced, pure=True) for traced in traces]
        sizes = [math.prod(variable.shape) for variable in self.watched]
        self.reader = RowReader(sizes, [traced.outputs[0].shape[0] for traced in traces])

    def warm_up(self) -> None:
        """Runs each function once, so that TensorFlow optimises its graph now."""
        self.before()
        for phase, measure in zip(self._phases, self.of_sums, strict=True):
            measure(*phase.packing.zeros())

    def row(self, sums: Sums) -> tf.Tensor:
        """Returns the whole row of a step that has one phase. It is for use within a trace."""
        return tf.concat([self._sample_variables(), self._measure(self._phases[0], *sums)], 0)

    def _sample_variables(self) -> tf.Tensor:
        samples = []
        for variable in self.watched:
            with self._stages.on(self._stages.home(variable)):
                samples.append(_first(tf.reshape(variable.value, [-1])))
        return tf.concat([[0.0], *samples], 0)  # The 0 keeps the list from being empty.

    def _measure(self, phase: Phase, *sums: Any) -> tf.Tensor:
        halves, samples = [tf.constant(0.0)], []
        for stage, vector, start in phase.packing.gradient_runs(sums):
            with self._stages.on(stage):
                length = vector.shape[0] if vector.shape.rank == 1 else None
                stride = norm_stride(length - start) if length else 1
                values = tf.cast(vector[start::stride] if start or stride > 1 else vector, tf.float32)
                halves.append(tf.nn.l2_loss(values) * stride if stride > 1 else tf.nn.l2_loss(values))
                samples += [_first(values)] if length else []
        norm = tf.sqrt(2 * tf.add_n(halves))
        if phase.update:
            norm /= phase.loss_scale()
        if phase.update and phase.update.denominator is not None:
            norm = tf.math.divide_no_nan(norm, phase.packing.number(sums, phase.packing.first_gradient - 1))
        return tf.concat([tf.stack([phase.loss(list(sums)), norm]), *samples], 0)


def _first(vector: tf.Tensor) -> tf.Tensor:
    return vector[:SAMPLE] if vector.shape[0] > SAMPLE else vector
