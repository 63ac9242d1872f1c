"""Cutting a traced virtual node into XLA programs that run one after another, each ending with a gradient bucket.

One program would give up its results all at once, and nothing could travel while it runs. The cut follows from the
graph alone, and a worker makes it whether or not it has peers, since XLA's fusions and so the bits may depend on it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import copy_operation, evaluate
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.functions.graphs import ancestors
from virtualflow.backends.tensorflow.step.functions.xla import call_compiled
from virtualflow.core.executor import current_listener
from virtualflow.core.task import Buckets

_SHAPES: dict[str, Callable[[list[int]], Any]] = {"Shape": list, "ShapeN": list, "Size": math.prod, "Rank": len}
"""XLA needs these as constants, in every program."""
_REPEATED = {"Const", "ReadVariableOp", "Identity", "Cast", "Reshape"}
"""These cost less to do again, on the function's own inputs, than to pass from one program to the next."""

Finish = Callable[[Callable[[], Any]], Any]
Values = dict[Any, tf.Tensor]
"""The value of each tensor of the traced graph, by that tensor's `ref()`."""


def cut(traced: Any, buckets: Buckets, finish: Finish, arguments: Sequence[Any]) -> "Segments | None":
    """Returns the programs for arguments of exactly these shapes, or None if the graph cannot be cut."""
    operations = ancestors(traced.graph.outputs)
    # Loops and branches pass values between them that cannot leave a program.
    if any(value.HasField("func") for each in operations for value in each.node_def.attr.values()):
        return None
    specs: dict[Any, tf.TensorSpec] = {}

    def find_shapes(*inputs: tf.Tensor) -> None:
        values = {inner.ref(): outer for inner, outer in zip(traced.graph.inputs, inputs, strict=False)}
        specs.update({key: tf.TensorSpec(v.shape, v.dtype) for key, v in _copy(traced, operations, values, {}).items()})

    trace_own(find_shapes, [tf.TensorSpec(argument.shape, argument.dtype) for argument in arguments])
    return Segments(traced, buckets, finish, specs) if all(s.shape.is_fully_defined() for s in specs.values()) else None


class Segments:
    """A virtual node as a series of XLA programs, which hands each gradient bucket to the thread's listener."""

    def __init__(self, traced: Any, buckets: Buckets, finish: Finish, specs: dict[Any, tf.TensorSpec]) -> None:
        """`buckets` are places among the results. `finish` compiles the last program, which has None in those."""
        self._traced = traced
        self._buckets = buckets
        self._finish = finish
        self._specs = specs
        graph = traced.graph
        self._arguments = graph.inputs[: len(graph.inputs) - len(traced.captured_inputs)]
        self._captures = {inner.ref() for _, inner in graph.captures}
        results = traced.structured_outputs
        self._rest = [
            None if any(place in bucket for bucket in buckets) else each for place, each in enumerate(results)
        ]
        self._results = [*([results[place] for place in bucket] for bucket in buckets), _leaves(self._rest)]

        everywhere = self._repeatable()
        self._operations: list[list[tf.Operation]] = []
        made: set[tf.Operation] = set()
        for wanted in self._results:
            self._operations.append(ancestors(wanted, made, _SHAPES))
            made.update(set(self._operations[-1]) - everywhere)
        self._inputs = list(map(self._taken_by, self._operations, self._results))
        self._passed: list[list[Any]] = []
        """For each program, the values that it makes for later ones."""
        self._kept: list[list[Any]] = []
        """For each program, the values from before it that later ones need."""
        known = {argument.ref() for argument in self._arguments}
        for index, operations in enumerate(map(set, self._operations)):
            later = dict.fromkeys(key for inputs in self._inputs[index + 1 :] for key in inputs)
            self._kept.append([key for key in later if key in known])
            self._passed.append([key for key in later if key not in known and key.deref().op in operations])
            known.update(self._passed[-1])
        self._programs = list(map(self._compile, range(len(self._inputs))))

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        values = {tensor.ref(): value for tensor, value in zip(self._arguments, arguments, strict=True)}
        early: dict[int, tf.Tensor] = {}
        for index, places in enumerate(self._buckets):
            outputs, passed = self._programs[index](*map(values.get, self._inputs[index])), self._passed[index]
            values = {key: values[key] for key in self._kept[index]} | dict(zip(passed, outputs, strict=False))
            early |= (bucket := dict(zip(places, outputs[len(passed) :], strict=True)))
            if listener := current_listener():
                listener(bucket)
        outputs = self._programs[-1](*map(values.get, self._inputs[-1]))
        for place in sorted(early):
            outputs.insert(place, early[place])
        return outputs

    def _compile(self, index: int) -> Function:
        def program(*inputs: tf.Tensor) -> Any:
            given = dict(zip(self._inputs[index], inputs, strict=True))
            values = _copy(self._traced, self._operations[index], given, self._specs)
            if index < len(self._buckets):
                return [values[key] for key in (*self._passed[index], *(each.ref() for each in self._results[index]))]
            return tf.nest.map_structure(lambda result: result if result is None else values[result.ref()], self._rest)

        def compiled(*inputs: tf.Tensor) -> Any:
            return (call_compiled if index < len(self._buckets) else self._finish)(partial(program, *inputs))

        return Function(trace_own(compiled, [self._specs[key] for key in self._inputs[index]]), pure=True)

    def _repeatable(self) -> set[tf.Operation]:
        operations: set[tf.Operation] = set()
        for operation in self._traced.graph.get_operations():
            is_cheap = operation.type in _REPEATED or not any(out.dtype.is_floating for out in operation.outputs)
            is_known = operation.type in _SHAPES or operation.type == "Placeholder"
            if is_known or (is_cheap and all(source.op in operations for source in operation.inputs)):
                operations.add(operation)
        return operations

    def _taken_by(self, operations: list[tf.Operation], results: list[tf.Tensor]) -> list[Any]:
        """Returns the arguments, and the earlier programs' values, that a program needs."""
        own = {operation for operation in operations if operation.type != "Placeholder"}
        sources = [source for operation in operations if operation.type not in _SHAPES for source in operation.inputs]
        keys = (source.ref() for source in (*sources, *results) if source.op not in own)
        return [key for key in dict.fromkeys(keys) if key not in self._captures]


def _copy(traced: Any, operations: Iterable[tf.Operation], values: Values, specs: dict[Any, tf.TensorSpec]) -> Values:
    """Copies operations into the trace that is under way. They change nothing, so their order is free."""
    captures = {inner.ref(): outer for outer, inner in traced.graph.captures}
    variables = {id(variable.handle): variable for variable in traced.variables}
    for operation in operations:
        keys, sources = ([tensor.ref() for tensor in tensors] for tensors in (operation.outputs, operation.inputs))
        shapes = [(specs or values)[key].shape for key in sources] if operation.type in _SHAPES else []
        if operation.type == "Placeholder":
            if (capture := captures.get(keys[0])) is not None:
                values[keys[0]] = capture
                if id(capture) in variables:
                    variables[id(capture)].read_value()  # This read tells the trace of the variable.
        elif shapes and all(shape.is_fully_defined() for shape in shapes):
            answer = _SHAPES[operation.type]
            values |= {k: tf.constant(answer(s.as_list()), k.deref().dtype) for k, s in zip(keys, shapes, strict=True)}
        elif (
            sources
            and all(_is_index(tensor) for tensor in operation.outputs)
            and all(_is_known(values[k]) for k in sources)
        ):
            # Some shapes follow only from such values, and TensorFlow's own inference gives up on them.
            results = evaluate(operation, [tf.get_static_value(values[key]) for key in sources])
            values |= zip(keys, map(tf.constant, results), strict=True)
        else:
            values |= zip(keys, copy_operation(operation, [values[key] for key in sources]), strict=True)
    return values


def _is_index(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank in (0, 1)


def _is_known(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.op.type == "Const" and _is_index(tensor)


def _leaves(nested: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nested) if leaf is not None]
