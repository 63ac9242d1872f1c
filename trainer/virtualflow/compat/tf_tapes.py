"""What gradient tapes record, and the calls that take a gradient from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from virtualflow.compat.patching import method_wrapped


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape that is recording now would record an operation on it."""
    return bool(record.should_record_backprop([tensor]))


def with_gradient(source: tf.Tensor, forwards: Callable[[], tf.Tensor], backwards: Callable[[Any], Any]) -> tf.Tensor:
    """A copy of `forwards()`, which tapes take for a function of `source` whose gradient is `backwards`.

    Unlike `tf.custom_gradient` it searches the graph for no variables, and takes a variable's handle as its source.
    """
    with record.stop_recording():
        result = tf.identity(forwards())
    record.record_operation("WithGradient", [result], [source], lambda upstream: [backwards(upstream)])
    return result


@contextmanager
def tape_methods_wrapped(graph: tf.Graph, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """While `graph` is the one being traced, runs `wrapper(method, *arguments, **options)` for every tape's method."""

    def wrapped(wrapper: Callable[..., Any], method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if tf.compat.v1.get_default_graph() is not graph:
            return method(*arguments, **options)
        return wrapper(method, *arguments, **options)

    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.enter_context(method_wrapped(tf.GradientTape, name, partial(wrapped, wrapper)))
        yield
