"""Looks into TensorFlow's traced graphs, changes them, and calls them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute

from virtualflow.backends.tensorflow.internals.patching import method_wrapped


def nested_operations(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    """Yields the type and name of each operation in the graph's branches, loops and nested functions, at any depth.

    `graph.as_graph_def()` has them too, but would copy the whole graph with its constants.
    """
    for function in graph._functions.values():
        for node in function.cached_definition.node_def:
            yield node.op, node.name


def loop_counters(inner: tf.Graph, outer: tf.Graph) -> list[tf.Tensor] | None:
    """Returns the counter of each loop between `outer` and `inner`, or None if a `tf.function` lies between them.

    Assumes that the counter is the first argument of a loop's body and of its condition.
    """
    counters = []
    while inner is not outer and inner is not None:
        if type(inner).__name__ in ("WhileBodyFuncGraph", "WhileCondFuncGraph"):
            counters.append(inner.get_operations()[0].outputs[0])
        elif type(inner).__name__ != "CondBranchFuncGraph":
            return None
        inner = getattr(inner, "outer_graph", None)
    return counters


def is_none_spec(spec: tf.TypeSpec) -> bool:
    """Returns whether it stands for a None in a dataset's elements. TensorFlow 2.19 does not export the class."""
    return type(spec).__name__ == "NoneTensorSpec"


def set_device(operation: tf.Operation, device: str) -> None:
    """Places an operation that exists already. Assumes that this counts while its graph is still being traced."""
    operation._set_device(device)


def copy_operation(operation: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Copies an operation into the current trace, without its control inputs or colocation.

    Assumes that eager inputs are captured.
    """
    types = [output.dtype for output in operation.outputs]
    graph = tf.compat.v1.get_default_graph()
    name = operation.name.lstrip("_")
    attributes = {key: value for key, value in operation.node_def.attr.items() if key != "_class"}
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            graph._add_function_recursive(operation.graph._functions[function.name])
    return list(graph._create_op_internal(operation.type, inputs, types, name=name, attrs=attributes).outputs)


def called_graph(operation: tf.Operation, attribute: str) -> tf.Graph:
    """Returns the function that a call, a branch or a loop names in this attribute. It takes the operation's inputs."""
    return operation.graph._functions[operation.get_attr(attribute).name].graph


def operations_observed(graph: tf.Graph, observe: Callable[[tf.Operation], None]) -> AbstractContextManager[None]:
    """Passes each new operation to `observe`. Assumes that a tape records it later, with its inputs of that time."""

    def observed(create: Any, /, *arguments: Any, **options: Any) -> tf.Operation:
        operation = create(*arguments, **options)
        if create.__self__ is graph:
            observe(operation)
        return operation

    return method_wrapped(type(graph), "_create_op_internal", observed)


def replace_input(operation: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Gives an operation another input. Assumes that this takes effect while the graph is still being traced."""
    operation._update_input(index, tensor)


def evaluate(operation: tf.Operation, inputs: list[Any]) -> list[Any]:
    """Runs a traced operation now, on the host. Assumes that eager execution takes types by their numbers."""
    given = ((name, operation.get_attr(name)) for name in operation.node_def.attr if not name.startswith("_"))
    attributes = [part for name, value in given for part in (name, getattr(value, "as_datatype_enum", value))]
    with tf.init_scope(), tf.device("/device:CPU:0"):
        tensors = list(map(tf.constant, inputs))
        results = execute.execute(operation.type, len(operation.outputs), tensors, tuple(attributes), context.context())
        return [result.numpy() for result in results]


def inlined(traced: Any, arguments: list[tf.Tensor], known: Iterable[tuple[tf.Tensor, Any]] = ()) -> list[tf.Tensor]:
    """Calls a concrete function on flat arguments, by copying all its operations into the trace that is under way.

    `known` pairs some of the function's tensors with values that take their place.
    """
    graph = tf.compat.v1.get_default_graph()
    for variable in traced.variables:
        graph.watch_variable(variable)
    inputs = [*arguments, *map(graph.capture, traced.captured_inputs)]
    names = {inner.name: outer for inner, outer in zip(traced.graph.inputs, inputs, strict=True)}
    definition = traced.graph.as_graph_def()
    for node in definition.node:
        if f"{node.name}:0" in names:  # Nothing reads it any more, but a function may hold no placeholder.
            node.op = "Const"
            node.ClearField("attr")
            node.attr["dtype"].type = tf.int32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0))
    names |= {inner.name: outer for inner, outer in known}
    return list(tf.import_graph_def(definition, names, [output.name for output in traced.graph.outputs], name=""))


def never_inlined(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Any:
    """Traces a function whose calls TensorFlow will not inline. Assumes that the attribute `_noinline` does that."""
    marked = tf.function(function, autograph=False, experimental_attributes={"_noinline": True})
    with tf.init_scope():
        return marked.get_concrete_function(*specs)


def run_after(operation: tf.Operation, earlier: tf.Operation) -> None:
    """Adds a control dependency. Assumes that this takes effect while the graph is still being traced."""
    operation._add_control_input(earlier)


def has_own_order(operation: tf.Operation) -> bool:
    """Returns whether a trace keeps the operation in order with others that have effects."""
    return bool(operation._is_stateful) and operation.type not in ("ReadVariableOp", "ResourceGather")


def variables_so_far(graph: tf.Graph) -> list[tf.Variable]:
    """Returns the variables that a trace has used. `graph.variables` stays empty until the trace has ended."""
    return list(graph._watched_variables)


def call_with_captures(traced: Any, inputs: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
    """Calls a concrete function on flat inputs, with other tensors and variable handles for its `captured_inputs`."""
    return traced._call_flat(inputs, captures)
