"""Sending the arguments of several virtual nodes to a GPU in one copy.

An upload queues behind the kernels before it, and the host waits for it. With one for each argument of each node, the
GPU would stand idle between nodes. So a node's XLA program takes one vector, and unpacks its arguments itself.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_ops import optimization_barrier
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.sums import constant

_WORD = tf.float32
"""It only carries bits. TensorFlow would keep a vector of int32 in the host's memory."""
_ALIGNMENT = 64
"""TensorFlow cuts a vector without a copy at multiples of so many words."""


def can_be_packed(specs: Sequence[tf.TensorSpec]) -> bool:
    return all(spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool for spec in specs)


class PackedFunction:
    """A function of arguments in the host's memory, which travel as one vector."""

    def __init__(self, function: Callable[[Callable[[], list[tf.Tensor]]], Any], specs: Sequence[Any]) -> None:
        """`function` is given what returns the arguments, and must call that under XLA."""
        self._specs = specs
        words = (_aligned(spec.shape.num_elements() * spec.dtype.size / _WORD.size) for spec in specs)
        *self._starts, self.length = itertools.accumulate(words, initial=0)
        traced = trace_own(lambda vector: function(lambda: self._unpack(vector)), [tf.TensorSpec([self.length], _WORD)])
        self.of_vector = Function(traced, pure=True)

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        return self.of_vector(*upload([(self, arguments)]))

    def pack(self, arguments: Sequence[Any], vector: np.ndarray) -> None:
        for argument, spec, start in zip(arguments, self._specs, self._starts, strict=True):
            vector[start:].view(spec.dtype.as_numpy_dtype)[: spec.shape.num_elements()] = np.ravel(argument)

    def _unpack(self, vector: tf.Tensor) -> list[tf.Tensor]:
        words, arguments = tf.bitcast(vector, tf.uint32), []
        for spec, start, stop in zip(self._specs, self._starts, [*self._starts[1:], self.length], strict=True):
            dtype = tf.uint8 if spec.dtype.is_bool else spec.dtype
            own = tf.reshape(words[start:stop], [-1, 2]) if dtype.size == 8 else words[start:stop]
            values = tf.reshape(tf.bitcast(own, dtype), [-1])[: spec.shape.num_elements()]
            # The barrier keeps this out of the model's kernels, whose order of additions could follow from it.
            arguments.append(optimization_barrier(tf.reshape(tf.cast(values, spec.dtype), spec.shape)))
        return arguments


def upload(calls: Sequence[tuple[PackedFunction, Sequence[Any]]]) -> list[tf.Tensor]:
    """Takes functions with their arguments, and returns a vector for each on the device that this thread uses."""
    lengths = [function.length for function, _ in calls]
    whole = np.zeros(sum(lengths), _WORD.as_numpy_dtype)
    for (function, arguments), start in zip(calls, itertools.accumulate(lengths, initial=0), strict=False):
        function.pack(arguments, whole[start : start + function.length])
    return list(tf.raw_ops.SplitV(value=whole, size_splits=constant(*lengths), axis=0, num_split=len(lengths)))


def _aligned(words: float) -> int:
    return math.ceil(words / _ALIGNMENT) * _ALIGNMENT
