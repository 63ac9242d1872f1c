"""Handing a virtual node's gradients over while its backward pass still runs.

They come in waves of a few vectors each. The node stays one function, with a call into Python after each wave.
Only under XLA is it cut into `segments`.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.step.function import Function, trace_own
from virtualflow.task import Waves

Listener = Callable[[dict[int, tf.Tensor]], None]
"""Takes vectors by their place among the node's results. It may be called from another thread, and again."""

_lane = threading.local()
_tickets = itertools.count()
_listeners: dict[int, Listener] = {}
_NO_TICKET = np.zeros((), np.int32)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """For the virtual nodes that this thread runs."""
    _lane.listener = listener
    try:
        yield
    finally:
        _lane.listener = None


def current_listener() -> Listener | None:
    return getattr(_lane, "listener", None)


class TappedFunction:
    """The same graph runs whether or not anyone listens, so listening cannot change a bit."""

    def __init__(self, traced: Any, specs: Sequence[Any], waves: Waves, folds_shapes: bool = False) -> None:
        def tapped(ticket: tf.Tensor, *inputs: Any) -> Any:
            results = traced(*inputs)
            for wave in waves:
                tf.cond(ticket > 0, partial(_tap, ticket, wave, results), lambda: ticket)
            return results

        specs = [tf.TensorSpec([], tf.int32), *specs]  # A GPU keeps this type in the host's memory.
        self._function = Function(trace_own(tapped, specs), pure=True, folds_shapes=folds_shapes)

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        if (listener := current_listener()) is None:
            return self._function(_NO_TICKET, *arguments)
        _listeners[ticket := next(_tickets) % 2**30 + 1] = listener
        try:
            return self._function(np.array(ticket, np.int32), *arguments)
        finally:
            del _listeners[ticket]


def _tap(ticket: tf.Tensor, wave: Sequence[int], results: Sequence[tf.Tensor]) -> tf.Tensor:
    def hand_over(ticket: tf.Tensor, *vectors: tf.Tensor) -> None:
        _listeners[int(ticket)](dict(zip(wave, vectors, strict=True)))

    tf.py_function(hand_over, [ticket, *(results[index] for index in wave)], [])
    return ticket
