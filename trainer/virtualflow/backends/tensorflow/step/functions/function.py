"""Tracing a function, and calling it with little overhead on any of a worker's devices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_context import function_config
from virtualflow.backends.tensorflow.internals.tf_graphs import call_with_captures, never_inlined
from virtualflow.backends.tensorflow.step.mirrors import Copies, current_mirror

T = TypeVar("T")


def inlining(trace: Callable[[Callable[..., Any]], T], function: Callable[..., Any]) -> T:
    """Calls `trace` so that it inlines the script's `tf.function`s, whose cached traces would keep one random key."""

    def inlined(*arguments: Any) -> Any:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            return function(*arguments)
        finally:
            tf.config.run_functions_eagerly(before)

    try:
        return trace(inlined)
    except tf.errors.OperatorNotAllowedInGraphError:  # One of them needs AutoGraph.
        return trace(function)


def trace(function: Callable[..., Any], specs: Sequence[Any], autograph: bool = False) -> Any:
    """Traces a function that may run the script's code."""
    return inlining(lambda function: trace_own(function, specs, autograph), function)


def trace_own(function: Callable[..., Any], specs: Sequence[Any], autograph: bool = False) -> Any:
    """Traces a function that runs none of the script's code. It changes no setting, so other threads may be at work."""
    return tf.function(function, autograph=autograph).get_concrete_function(*specs)


class Function:
    """Calls a traced function on arrays and tensors, and returns a flat list of tensors.

    TensorFlow's own way to call a traced function spends several times longer in Python than the bare operation.
    """

    def __init__(self, traced: Any, *, pure: bool, folds_shapes: bool = False, config: bytes = b"") -> None:
        """A `pure` function writes no variable, so after a failure it can be run again for a better message.

        With `folds_shapes` it is called the usual way, which tells the graph optimiser the variables' shapes.
        """
        self.traced = traced
        self._pure = pure
        self._captures = list(traced.captured_inputs)
        self._copies: dict[str, Copies] = {}
        self._types = [output.dtype for output in traced.outputs]
        self._config = config or function_config()
        # The bare operation would bring every input and output to one device, and calls that run at the same time
        # would take each other's tensors where they pass between devices.
        devices = {each.device for each in (*traced.variables, *traced.graph.get_operations())}
        self._is_bare = not folds_shapes and all(device.endswith(":0") for device in devices if device)

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        flat: list[Any] = []
        for argument in arguments:
            plain = isinstance(argument, np.ndarray | tf.Tensor)
            flat += [argument] if plain else tf.nest.flatten(argument, expand_composites=True)
        captures = self._captures
        if mirror := current_mirror():
            if mirror.device not in self._copies:
                self._copies[mirror.device] = Copies(captures, self.traced.variables, mirror.device)
            mirror.refresh(self._copies[mirror.device])
            captures = self._copies[mirror.device].captures
        if not self._is_bare:
            return self._call_as_usual(flat, captures)
        try:
            return self._call_bare(flat + captures) if tf.executing_eagerly() else self._call_apart(flat + captures)
        except tf.errors.OpError as error:
            failure = error
        if self._pure:
            self._call_as_usual(flat, captures)  # It then fails with the line of the user's code in the message.
        raise failure

    def _call_bare(self, inputs: Sequence[Any], traced: Any = None) -> list[tf.Tensor]:
        settings = {"Tout": self._types, "config_proto": self._config}
        return list(tf.raw_ops.StatefulPartitionedCall(args=inputs, f=traced or self.traced, **settings))

    def _call_apart(self, inputs: Sequence[Any]) -> list[tf.Tensor]:
        """Calls it from within a trace, so that it is optimised as in an eager call: by itself, and told no shapes."""
        specs = [tf.TensorSpec(None, each.dtype) for each in inputs]
        return self._call_bare(inputs, never_inlined(lambda *inputs: self._call_bare(inputs), specs))

    def _call_as_usual(self, flat: Sequence[Any], captures: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs = [tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in flat]
        return list(tf.nest.flatten(call_with_captures(self.traced, inputs, captures), expand_composites=True))
