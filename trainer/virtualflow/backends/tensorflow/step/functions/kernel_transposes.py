"""Transposing a large kernel once for all of a worker's virtual nodes, in place of once in each backward pass."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.cpu_substitutes import is_transposition, transposed
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own


class KernelTransposes:
    """The transposes that a traced function makes of variables, and a way to make them outside it."""

    def __init__(self, traced: Any) -> None:
        by_handle = {id(variable.handle): variable for variable in traced.variables}
        handles = {
            transposition.outputs[0].ref(): id(outer)
            for outer, inner in traced.graph.captures
            for read in inner.consumers()
            if id(outer) in by_handle and read.type == "ReadVariableOp"
            for transposition in filter(is_transposition, read.outputs[0].consumers())
        }

        def make() -> list[tf.Tensor]:
            """A layer that is called many times, as an unrolled one is, gets one transpose for all its calls."""
            made = {handle: transposed(by_handle[handle]) for handle in dict.fromkeys(handles.values())}
            return [made[handle] for handle in handles.values()]

        self.tensors: list[tf.Tensor] = [each.deref() for each in handles]
        """The transposes in the traced graph."""
        self.values: Callable[[], list[tf.Tensor]] = list
        """Returns what those tensors are for the present weights."""
        if handles:
            self.values = Function(trace_own(make, []), pure=True)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Surrounds calls between which no weight changes."""
        make, lock = self.values, threading.Lock()
        kept = functools.cache(make)

        def once() -> list[tf.Tensor]:
            with lock:  # Nodes that start side by side would each make copies of their own.
                return kept()

        self.values = once
        try:
            yield
        finally:
            self.values = make
