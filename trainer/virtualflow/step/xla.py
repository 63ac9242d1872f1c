"""Which functions XLA compiles.

Compiling changes the bits, so the answer never depends on a timing or on a worker's past. It follows from the traced
graph, its shapes and the numerics, which all equal workers share.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

# What XLA accepts, but would run badly. To keep a scatter in order it makes a loop of it, with a turn for each index.
# Scatters that only take the least or the greatest need no order, and `row_updates` makes the only ones that we allow.
_SCATTER = re.compile(r" (select-and-)?scatter\((?!.*unordered_scatter)")
_DATA_DEPENDENT = re.compile(r"\[[\d,]*<=\d")  # A length of which only a bound is known.
_UNCOMPILABLE = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, ValueError


@dataclass(frozen=True)
class Compiler:
    xla: bool = False
    """Whether to use XLA wherever it has no obstacle."""
    gpu: bool = False
    exact: bool = True

    @property
    def fixes_shapes(self) -> bool:
        """Whether every shape must be known before a function runs. A GPU would work them out, and the host wait."""
        return self.xla or self.gpu

    def obstacle(self, function: Callable[..., Any], specs: Sequence[Any]) -> str | None:
        """Why a traced function cannot be compiled for these arguments. It is translated, but not optimised or run."""
        if not all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in specs):
            return "it takes strings, or ragged or sparse tensors"
        try:
            program = _jitted(function).experimental_get_compiler_ir(*specs)(stage="hlo")
        except _UNCOMPILABLE as error:
            return " ".join(str(error).split())[:300]
        if self.exact and _SCATTER.search(program):
            return "it holds a scatter, which XLA would have to run one index at a time"
        return "it has shapes that depend on the data" if _DATA_DEPENDENT.search(program) else None


PLAIN = Compiler()


def call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """For use during a trace."""
    return _jitted(function).get_concrete_function(*arguments)(*arguments)


def call_plainly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _jitted(function: Callable[..., Any]) -> Any:
    def compiled(*arguments: Any) -> Any:
        return function(*arguments)

    return tf.function(compiled, autograph=False, jit_compile=True)
