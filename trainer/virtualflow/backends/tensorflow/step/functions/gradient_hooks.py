"""Handing a virtual node's gradients over while its backward pass still runs.

The gradients are grouped into buckets of a few vectors each. The node stays one function, with a gradient hook, which
is a call into Python, after each bucket. Only under XLA is it cut into `segments`.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import has_own_order, inlined, run_after
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.functions.graphs import ancestors
from virtualflow.backends.tensorflow.step.functions.kernel_transposes import KernelTransposes
from virtualflow.core.executor import Listener, current_listener
from virtualflow.core.task import Buckets

_tickets = itertools.count()
_listeners: dict[int, Listener] = {}


class HookedFunction:
    """A node's function with a hook after each bucket. The same graph runs whether or not anyone listens."""

    def __init__(
        self, traced: Any, original: Any, specs: Sequence[Any], buckets: Buckets, folds_shapes: bool = False
    ) -> None:
        """`original` computes the same as `traced`, and is run only to explain an error."""
        self.transposes = KernelTransposes(traced)
        made_outside = self.transposes.tensors

        def hooked(ticket: tf.Tensor, transposes: list[tf.Tensor], *inputs: Any) -> Any:
            known = zip(made_outside, transposes, strict=True)
            results = inlined(traced, tf.nest.flatten(inputs, expand_composites=True), known)
            hooks = [tf.cond(ticket > 0, partial(_hook, ticket, bucket, results), lambda: ticket) for bucket in buckets]
            _hold_back([[results[place] for place in bucket] for bucket in buckets] + [results], hooks)
            return results

        ticket = tf.TensorSpec([], tf.int32)  # A GPU keeps this type in the host's memory.
        specs = [ticket, [tf.TensorSpec(each.shape) for each in made_outside], *specs]
        self._function = Function(trace_own(hooked, specs), pure=False, folds_shapes=folds_shapes)
        self._original = Function(original, pure=True, folds_shapes=folds_shapes)

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        ticket = 0
        if listener := current_listener():
            _listeners[ticket := next(_tickets) % 2**30 + 1] = listener
        try:
            return self._function(np.array(ticket, np.int32), self.transposes.values(), *arguments)
        except tf.errors.OpError as error:
            failure = error
        finally:
            _listeners.pop(ticket, None)
        self._original(*arguments)  # Only its operations know the lines of the user's code.
        raise failure


def _hold_back(buckets: list[list[tf.Tensor]], hooks: list[tf.Tensor]) -> None:
    """Lets the backward pass go on only after each hook. Left alone, TensorFlow may put off a gradient to the end."""
    made = set(ancestors(buckets[0]))
    pieces = []
    for bucket in buckets[1:]:
        pieces.append(ancestors(bucket, made))
        made.update(pieces[-1])
    if any(has_own_order(operation) for piece in pieces for operation in piece):
        return  # TensorFlow runs those before any hook.
    for hook, piece in zip(hooks, map(set, pieces), strict=True):
        for operation in (operation for operation in piece if operation.name.startswith("gradient_tape/")):
            if any(source.dtype.is_floating and source.op not in piece for source in operation.inputs):
                run_after(operation, hook.op)


def _hook(ticket: tf.Tensor, bucket: Sequence[int], results: Sequence[tf.Tensor]) -> tf.Tensor:
    def hand_over(ticket: tf.Tensor, *vectors: tf.Tensor) -> None:
        _listeners[int(ticket)](dict(zip(bucket, vectors, strict=True)))

    tf.py_function(hand_over, [ticket, *(results[index] for index in bucket)], [])
    return ticket
