"""Deciding which functions XLA compiles.

Compiling changes the bits, so the answer never depends on a timing or on a worker's past. It follows from the traced
graph, its shapes and the numerics, which all equal workers share.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_names import name_by_contents
from virtualflow.backends.tensorflow.step.functions.graphs import DATA_DEPENDENT, needed_operations
from virtualflow.core import runtime

REFUSALS = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
"""XLA raises these, before it runs anything, for a graph that it cannot compile. A broken install raises others."""

# XLA accepts these, but runs them badly. To keep a scatter in order, it loops over the indexes one by one.
_SCATTER = re.compile("Segment|Bincount|SparseToDense|^ScatterNd|^TensorScatter")
# The gradient of a loop keeps each iteration's shapes in a list. XLA needs them as constants, and is slow to refuse.
_LOOP_GRADIENT = "TensorListPopBack"


@dataclass(frozen=True)
class Compiler:
    """The settings that decide how a step is traced and compiled."""

    xla: bool = False
    """Whether to use XLA wherever it has no obstacle."""
    gpu: bool = False
    exact: bool = True

    @property
    def fixes_shapes(self) -> bool:
        """Whether every shape must be known before a function runs. A GPU would work them out, and the host wait."""
        return self.xla or self.gpu

    def obstacle(self, traced: Any) -> str | None:
        """Returns a reason not to give XLA this function, if there is one. Only a dry run tells if XLA accepts it."""
        for kind, name in needed_operations(traced.graph):
            if self.exact and _SCATTER.search(kind):
                return f"it holds a scatter, which XLA would run one index at a time ({kind} at {name})"
            if DATA_DEPENDENT.search(kind):
                return f"it has shapes that depend on the data ({kind} at {name})"
            if kind == _LOOP_GRADIENT:
                return f"it takes the gradient of a loop, as a recurrent layer does unless it is unrolled (at {name})"
        return None


PLAIN = Compiler()


def cause_of(refusal: tf.errors.OpError) -> str:
    """Returns the message of XLA's refusal, without the stack traces that TensorFlow puts around it."""
    lines = [line.rpartition("}} ")[2] for line in refusal.message.splitlines() if line[:1].strip()]
    preamble = ("Graph execution error", "Detected at node", "<stack traces")
    return next((line for line in lines if not line.startswith(preamble)), refusal.message)[:400]


def call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function through XLA, from within a trace."""

    def compiled(*arguments: Any) -> Any:
        results = function(*arguments)
        name_by_contents(tf.compat.v1.get_default_graph())  # So that a newcomer finds a member's program.
        return results

    with tf.init_scope():  # A large answer is received into tensors.
        runtime.take_programs()
    return tf.function(compiled, autograph=False, jit_compile=True).get_concrete_function(*arguments)(*arguments)


def call_plainly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
