"""What gradient tapes record, and the calls that take a gradient from them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import custom_gradient
from tensorflow.python.util import tf_decorator

from virtualflow.backends.tensorflow.internals.patching import method_wrapped, replaced


class BackwardPass(NamedTuple):
    """One run of the backward function of a `tf.custom_gradient`, in a trace."""

    results: list[tf.Tensor]
    """The tensors that the forward function returned."""
    upstream: list[tf.Tensor]
    operations: list[tf.Operation]
    gradients: list[tf.Tensor]


def is_watched(tensor: tf.Tensor) -> bool:
    """Returns whether a tape that is recording now would record an operation on the tensor."""
    return bool(record.should_record_backprop([tensor]))


def with_gradient(source: tf.Tensor, forwards: Callable[[], tf.Tensor], backwards: Callable[[Any], Any]) -> tf.Tensor:
    """Returns a copy of `forwards()`, which tapes take for a function of `source` whose gradient is `backwards`.

    Unlike `tf.custom_gradient` it does not search the graph for variables, and `source` may be a variable's handle.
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


def custom_gradients_observed(
    graph: tf.Graph, observer: Callable[[], Callable[[BackwardPass], None]]
) -> AbstractContextManager[None]:
    """Calls `observer` for each forward function traced into `graph`. What that returns sees its backward passes.

    TensorFlow's and Keras's own are left out. Assumes that the decorator looks up its graph mode at each call.
    """
    decorate = custom_gradient._graph_mode_decorator

    def decorated(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        @wraps(function)
        def forwards(*inputs: Any) -> Any:
            results, backwards = function(*inputs)
            is_foreign = not (getattr(backwards, "__module__", None) or "").startswith(("tensorflow.", "keras."))
            if not (is_foreign and tf.compat.v1.get_default_graph() is graph):
                return results, backwards
            observe = observer()

            def observed(*upstream: Any, **named: Any) -> Any:
                dense = list(map(tf.convert_to_tensor, upstream))
                start = len(graph.get_operations())
                gradients = backwards(*dense, **named)
                given = [tf.convert_to_tensor(each) for each in tf.nest.flatten(gradients) if each is not None]
                observe(BackwardPass(tf.nest.flatten(results), dense, graph.get_operations()[start:], given))
                return gradients

            return results, tf_decorator.make_decorator(backwards, observed)  # TensorFlow reads its signature.

        return decorate(forwards, arguments, options)

    return replaced(custom_gradient, "_graph_mode_decorator", decorated)


def has_custom_gradient(operation: tf.Operation) -> bool:
    """Returns whether `tf.custom_gradient` made the operation. Assumes that it names its gradient in an attribute."""
    return "_gradient_op_type" in operation.node_def.attr
