"""Cutting a traced virtual node into XLA programs that run one after another, each ending with a wave of gradients.

One program would give up its results all at once, and nothing could travel while it runs. The cut follows from the
graph alone, and a worker makes it whether or not it has peers, since XLA's fusions and so the bits may depend on it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from virtualflow.compat.tf_graphs import copy_operation
from virtualflow.step.function import Function, trace_own
from virtualflow.step.taps import Listener, current_listener
from virtualflow.step.xla import call_compiled
from virtualflow.task import Waves

_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_REPEATED = {"Const", "ReadVariableOp", "Identity", "Cast", "Reshape"}
"""These cost less to do again, on the function's own inputs, than to pass from one program to the next."""

Values = dict[Any, tf.Tensor]
"""By the `ref()` of a tensor of the traced graph."""


def can_be_cut(traced: Any) -> bool:
    """Loops and branches pass values between them that cannot leave a program."""
    operations = _needed(traced.graph.outputs, set())
    return not any(value.HasField("func") for each in operations for value in each.node_def.attr.values())


class Segments:
    """For arguments of exactly the shapes of those that it is made with."""

    def __init__(
        self, traced: Any, waves: Waves, finish: Callable[[Callable[[], Any]], Any], arguments: Sequence[Any]
    ) -> None:
        """`waves` are places among the results. `finish` compiles the last program, which has None in those places."""
        self._traced = traced
        self._waves = waves
        self._finish = finish
        graph = traced.graph
        self._arguments = graph.inputs[: len(graph.inputs) - len(traced.captured_inputs)]
        self._captures = {inner.ref(): outer for outer, inner in graph.captures}
        results = traced.structured_outputs
        self._rest = [None if any(place in wave for wave in waves) else each for place, each in enumerate(results)]
        self._results = [*([results[place] for place in wave] for wave in waves), _leaves(self._rest)]
        self._shapes: dict[Any, Any] = {}
        self._programs: list[Function] = []

        everywhere = self._repeatable()
        self._operations: list[list[tf.Operation]] = []
        made: set[tf.Operation] = set()
        for wanted in self._results:
            self._operations.append(_needed(wanted, made, _SHAPES))
            made.update(set(self._operations[-1]) - everywhere)
        self._inputs = list(map(self._taken_by, self._operations, self._results))
        self._passed: list[list[Any]] = []
        """What each program makes for later ones."""
        self._kept: list[list[Any]] = []
        """What later ones need from before it."""
        known = {argument.ref() for argument in self._arguments}
        for index, operations in enumerate(map(set, self._operations)):
            later = dict.fromkeys(key for inputs in self._inputs[index + 1 :] for key in inputs)
            self._kept.append([key for key in later if key in known])
            self._passed.append([key for key in later if key not in known and key.deref().op in operations])
            known.update(self._passed[-1])
        self._shapes = self._find_shapes(arguments)
        self._through(arguments, None)  # Each program's shapes are those of the results before it.

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        return self._through(arguments, current_listener())

    def _through(self, arguments: Sequence[Any], listener: Listener | None) -> list[tf.Tensor]:
        values = {tensor.ref(): value for tensor, value in zip(self._arguments, arguments, strict=True)}
        early: dict[int, tf.Tensor] = {}
        for index, (inputs, passed, kept) in enumerate(zip(self._inputs, self._passed, self._kept, strict=True)):
            if index == len(self._programs):
                self._programs.append(self._compile(index, [values[key] for key in inputs]))
            outputs = self._programs[index](*(values[key] for key in inputs))
            if index < len(self._waves):
                values = {key: values[key] for key in kept} | dict(zip(passed, outputs, strict=False))
                early |= (wave := dict(zip(self._waves[index], outputs[len(passed) :], strict=True)))
                if listener:
                    listener(wave)
        for place in sorted(early):
            outputs.insert(place, early[place])
        return outputs

    def _compile(self, index: int, given: Sequence[Any]) -> Function:
        def program(*inputs: tf.Tensor) -> Any:
            values = self._run(self._operations[index], dict(zip(self._inputs[index], inputs, strict=True)))
            if index < len(self._waves):
                return [values[key] for key in (*self._passed[index], *(each.ref() for each in self._results[index]))]
            return tf.nest.map_structure(lambda result: result if result is None else values[result.ref()], self._rest)

        def compiled(*inputs: tf.Tensor) -> Any:
            return (call_compiled if index < len(self._waves) else self._finish)(partial(program, *inputs))

        return Function(trace_own(compiled, [tf.TensorSpec(each.shape, each.dtype) for each in given]), pure=True)

    def _run(self, operations: Iterable[tf.Operation], values: Values) -> Values:
        """Copies operations into the graph that is being traced. They change nothing, so their order is free."""
        variables = {id(variable.handle): variable for variable in self._traced.variables}
        for operation in operations:
            keys = [output.ref() for output in operation.outputs]
            if operation.type == "Placeholder":
                if (capture := self._captures.get(keys[0])) is not None:
                    if id(capture) in variables:
                        variables[id(capture)].read_value()  # So that the trace knows of the variable.
                    values[keys[0]] = capture
            elif keys and keys[0] in self._shapes:
                values |= {key: tf.constant(self._shapes[key]) for key in keys}
            else:
                inputs = [values[source.ref()] for source in operation.inputs]
                values |= zip(keys, copy_operation(operation, inputs), strict=True)
        return values

    def _find_shapes(self, arguments: Sequence[Any]) -> dict[Any, Any]:
        """XLA needs shapes as constants, in every program. It works them out here, and drops all that they describe."""
        needed = _needed(self._traced.graph.outputs, set())
        shapes = [output for operation in needed if operation.type in _SHAPES for output in operation.outputs]

        def program(*inputs: tf.Tensor) -> list[tf.Tensor]:
            given = {tensor.ref(): value for tensor, value in zip(self._arguments, inputs, strict=True)}
            values = self._run(_needed(shapes, set()), given)
            return [values[shape.ref()] for shape in shapes]

        found = call_compiled(program, *map(tf.convert_to_tensor, arguments)) if shapes else []
        return {shape.ref(): value.numpy() for shape, value in zip(shapes, found, strict=True)}

    def _repeatable(self) -> set[tf.Operation]:
        operations: set[tf.Operation] = set()
        for operation in self._traced.graph.get_operations():
            is_cheap = operation.type in _REPEATED or not any(out.dtype.is_floating for out in operation.outputs)
            is_known = operation.type in _SHAPES or operation.type == "Placeholder"
            if is_known or (is_cheap and all(source.op in operations for source in operation.inputs)):
                operations.add(operation)
        return operations

    def _taken_by(self, operations: list[tf.Operation], results: list[tf.Tensor]) -> list[Any]:
        """The arguments, and the earlier programs' values, that a program needs."""
        own = {operation for operation in operations if operation.type != "Placeholder"}
        sources = [source for operation in operations if operation.type not in _SHAPES for source in operation.inputs]
        keys = (source.ref() for source in (*sources, *results) if source.op not in own)
        return [key for key in dict.fromkeys(keys) if key not in self._captures]


def _leaves(nested: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nested) if leaf is not None]


def _needed(results: Iterable[tf.Tensor], made: set[tf.Operation], ends: Iterable[str] = ()) -> list[tf.Operation]:
    """In the graph's order. The search stops before those that are `made`, and at those of the types in `ends`."""
    waiting = list(dict.fromkeys(result.op for result in results if result.op not in made))
    seen = set(waiting)
    for operation in waiting:
        if operation.type not in ends:
            fresh = dict.fromkeys(each.op for each in operation.inputs if each.op not in seen and each.op not in made)
            waiting += fresh
            seen.update(fresh)
    return [operation for operation in waiting[0].graph.get_operations() if operation in seen] if waiting else []
