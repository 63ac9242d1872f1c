"""Runs a virtual node's trace in rounds, with the nodes' exchanges between them.

In a round every node computes its contributions to all the exchanges that it can reach. The group adds or joins them,
and each worker computes once what follows from the results alone, such as a contrastive loss. After the last round the
nodes compute their own results.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import copy_operation, has_own_order
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.functions.graphs import ancestors
from virtualflow.backends.tensorflow.step.functions.node_function import Finish, NodeFunction, whole
from virtualflow.backends.tensorflow.step.functions.xla import Compiler
from virtualflow.backends.tensorflow.step.packing import Packing
from virtualflow.backends.tensorflow.step.sharding.collectives import Collective
from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.task import Group

MOST_REPEATS = 2
"""Up to this many rounds, each starts again from the data, so that memory holds the activations of only one node.

With more, as under batch normalization, the time would grow with their square, so each node keeps its activations.
"""

Values = dict[int, Any]
"""The values of tensors of the traced graph, by the `id` of each tensor."""
Inputs = Callable[[int], list[Any] | None]
"""A function that returns a node's place and data, or None if the node has no rows."""
Call = Callable[..., list[tf.Tensor]]


@dataclass
class _Program:
    """A part of the traced graph."""

    operations: list[tf.Operation]
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor] = field(default_factory=list)
    """The tensors that later programs take from it."""


@dataclass
class _Round:
    added: list[tf.Tensor]
    joined: list[Collective]
    packing: Packing

    @cached_property
    def zeros(self) -> Sums:
        return self.packing.zeros()


class Rounds:
    """A trace that has been cut at its exchanges into programs for the nodes and programs for the worker."""

    def __init__(
        self,
        traced: Any,
        exchanges: Sequence[Collective],
        first_place: tf.Tensor,
        data: Sequence[Any],
        compiler: Compiler,
        finish: Finish,
        stages: Stages,
    ) -> None:
        """`traced` takes a node's place and then data of these specs. `finish` is for the last program's results."""
        self._traced, self.first_place = traced, first_place
        graph = traced.graph
        self._arguments = graph.inputs[: len(graph.inputs) - len(traced.captured_inputs)]
        self._captures = {id(inner): outer for outer, inner in graph.captures}
        ends = [*graph.outputs, *filter(has_own_order, graph.get_operations())]
        levels, local, shared = self._classify(ancestors(ends), {exchange.result.op for exchange in exchanges})

        self.rounds: list[_Round] = []
        for level in range(max(levels[exchange.result.op] for exchange in exchanges)):
            own = [exchange for exchange in exchanges if levels[exchange.result.op] == level + 1]
            added = [exchange.result for exchange in own if exchange.axis is None]
            joined = [exchange for exchange in own if exchange.axis is not None]
            self.rounds.append(_Round(added, joined, Packing(added, stages, [])))
        self.keeps_activations = len(self.rounds) > MOST_REPEATS

        self.of_nodes: list[_Program] = []
        made = set(shared)
        for targets in (*map(_contributions, self.rounds), ends):
            self.of_nodes.append(self._program(targets, made))
            if self.keeps_activations:
                made |= local.intersection(self.of_nodes[-1].operations)
        self.of_worker: list[_Program] = []
        for index, each in enumerate(self.rounds):
            results = {tensor.op for tensor in _results(each)}
            targets = [op for op in levels if op in shared and levels[op] == index + 1 and op not in results]
            self.of_worker.append(self._program(targets, shared.difference(targets)))
            self.of_worker[-1].inputs = [tensor for tensor in self.of_worker[-1].inputs if tensor.op not in results]
        taken = {id(tensor): tensor for program in (*self.of_nodes, *self.of_worker) for tensor in program.inputs}
        for program in self.of_nodes:
            operations = local.intersection(program.operations)
            program.outputs = [tensor for tensor in taken.values() if tensor.op in operations]
        for index, program in enumerate(self.of_worker):
            program.outputs = [t for t in taken.values() if t.op in shared and levels[t.op] == index + 1]
        self.last_uses = {id(tensor): index for index, program in enumerate(self.of_nodes) for tensor in program.inputs}

        self.functions = [
            NodeFunction(
                partial(self._trace_node, index),
                _specs([*program.inputs, self._arguments[0]]),
                data,
                compiler,
                whole if index < len(self.rounds) else finish,
            )
            for index, program in enumerate(self.of_nodes)
        ]
        self.worker_functions = list(map(self._worker_function, self.rounds, self.of_worker))

    def run(
        self, group: Group, inputs: Inputs, first_place: np.ndarray, words: Sequence[int], agree: Callable[[Any], bool]
    ) -> Callable[[int], list[tf.Tensor]] | None:
        """Makes all exchanges, and returns a function that gives a node's results.

        It returns None as soon as `agree` declines the members' control words.
        """
        batch = _Batch(self, inputs, first_place, NodeFunction.__call__)
        for index, each in enumerate(self.rounds):
            sums: Sums = []
            pieces: Sequence[Any] = []
            if each.added:
                total = group.sum(partial(batch.summands, index), words)
                if not agree(total.words):
                    return None
                sums = total.sums
            if each.joined:
                said, pieces = zip(*group.gather(partial(batch.pieces, index, words)), strict=True)
                if not agree(list(said)):
                    return None
            if group.nodes:  # A newcomer that is catching up has no nodes.
                batch.take(index, sums, [piece for piece in pieces if piece is not None])
        return batch.results

    def alone(self, inputs: list[Any], call: Call = NodeFunction.__call__) -> list[tf.Tensor]:
        """Returns the results of a node that is the whole batch. Each program runs as `call(function, *arguments)`."""
        batch = _Batch(self, lambda _: inputs, inputs[0], call)
        for index, each in enumerate(self.rounds):
            batch.take(index, batch.summands(index, 0) if each.added else [], [batch.pieces(index, (), 0)[1]])
        return batch.results(0)

    def _classify(
        self, operations: list[tf.Operation], exchanges: Collection[tf.Operation]
    ) -> tuple[dict[tf.Operation, int], set[tf.Operation], set[tf.Operation]]:
        """Sorts the operations by what they need.

        It returns the number of rounds before each operation, those that need a node's own data, and those that need
        only the exchanges' results. The rest need only weights, and are repeated wherever they are used.
        """
        levels: dict[tf.Operation, int] = {}
        local, shared = {argument.op for argument in self._arguments}, set()
        for op in operations:
            sources = [] if op is self.first_place.op else [tensor.op for tensor in op.inputs]
            levels[op] = max((levels[source] for source in sources), default=0) + (op in exchanges)
            if op not in exchanges and not local.isdisjoint(sources):
                local.add(op)
            elif levels[op]:
                shared.add(op)
        return levels, local - {argument.op for argument in self._arguments}, shared

    def _program(self, targets: Sequence[Any], made: set[tf.Operation]) -> _Program:
        given = made | {self.first_place.op}
        operations = ancestors(targets, given)
        used = [*(tensor for op in operations for tensor in op.inputs), *filter(tf.is_tensor, targets)]
        return _Program(operations, list({id(tensor): tensor for tensor in used if tensor.op in given}.values()))

    def _copy(
        self, program: _Program, inputs: Sequence[tf.Tensor], arguments: Sequence[tf.Tensor]
    ) -> Callable[[tf.Tensor], tf.Tensor]:
        """Copies a program into the current trace, with `arguments` in the place of `inputs`.

        It returns a function that finds a tensor's copy.
        """
        values = {id(t): _as(argument, t.dtype) for t, argument in zip(inputs, arguments, strict=True)}
        variables = {id(variable.handle): variable for variable in self._traced.variables}
        for op in program.operations:
            if op.type != "Placeholder":
                with tf.device(op.device):
                    copies = copy_operation(op, [values[id(tensor)] for tensor in op.inputs])
                for tensor, copy in zip(op.outputs, copies, strict=True):
                    copy.set_shape(tensor.shape)
                    values[id(tensor)] = copy
            elif (capture := self._captures.get(id(op.outputs[0]))) is not None:
                values[id(op.outputs[0])] = capture
                if id(capture) in variables:
                    tf.compat.v1.get_default_graph().watch_variable(variables[id(capture)])
        return lambda tensor: values[id(tensor)]

    def _trace_node(self, index: int, *arguments: Any) -> Any:
        program = self.of_nodes[index]
        given = tf.nest.flatten(arguments, expand_composites=True)
        copy = self._copy(program, [*program.inputs, *self._arguments], given)
        if index == len(self.rounds):
            return tf.nest.map_structure(copy, self._traced.structured_outputs)
        each = self.rounds[index]
        sources = list(map(copy, _contributions(each)))
        return [*each.packing.pack(sources), *map(_passed, [*sources[len(each.added) :], *map(copy, program.outputs)])]

    def _worker_function(self, each: _Round, program: _Program) -> Function:
        vectors = each.packing.specs if each.added else []
        joined = [exchange.result for exchange in each.joined]

        def compute(*arguments: tf.Tensor) -> list[tf.Tensor]:
            sums, rest = arguments[: len(vectors)], arguments[len(vectors) :]
            given = [*(each.packing.unpack(sums) if sums else []), *rest]
            copy = self._copy(program, [*_results(each), *program.inputs], given)
            return [*(_passed(copy(tensor)) for tensor in program.outputs), tf.zeros([])]  # A function needs a result.

        return Function(trace_own(compute, [*vectors, *_specs([*joined, *program.inputs])]), pure=True)


@dataclass
class _Node:
    inputs: list[Any] | None
    done: int = 0
    """How many programs it has run."""
    contributions: list[tf.Tensor] = field(default_factory=list)
    kept: Values = field(default_factory=dict)


class _Batch:
    """One batch on its way through the rounds. A node may start late, as when an audit computes it again."""

    def __init__(self, rounds: Rounds, inputs: Inputs, first_place: np.ndarray, call: Call) -> None:
        self._rounds, self._inputs, self._call = rounds, inputs, call
        self._shared: Values = {id(rounds.first_place): first_place}
        self._nodes: dict[int, _Node] = {}

    def summands(self, index: int, node: int) -> Sums:
        each, state = self._rounds.rounds[index], self._advance(node, index)
        return state.contributions[: len(each.packing.specs)] if state.inputs else each.zeros

    def pieces(self, index: int, words: Sequence[int], node: int) -> tuple[list[int], Any]:
        each, state = self._rounds.rounds[index], self._advance(node, index)
        pieces = [np.asarray(piece) for piece in state.contributions[len(each.packing.specs) :]]
        return list(words), pieces if state.inputs else None

    def take(self, index: int, sums: Sums, pieces: Sequence[Sequence[np.ndarray]]) -> None:
        """Computes what follows from a round's sums, and from the pieces of each node that has rows."""
        each, program = self._rounds.rounds[index], self._rounds.of_worker[index]
        joined = [
            np.concatenate([piece[place] for piece in pieces], exchange.axis)
            for place, exchange in enumerate(each.joined)
        ]
        earlier = [self._shared[id(tensor)] for tensor in program.inputs]
        results = self._rounds.worker_functions[index](*sums, *joined, *earlier)
        self._shared.update(zip(map(id, program.outputs), results, strict=False))

    def results(self, node: int) -> list[tf.Tensor]:
        """Returns a node's results, which are none if it has no rows."""
        self._advance(node, len(self._rounds.rounds))
        return self._nodes.pop(node).contributions

    def _advance(self, node: int, last: int) -> _Node:
        if node not in self._nodes:
            self._nodes[node] = _Node(self._inputs(node))
        state, rounds = self._nodes[node], self._rounds
        for index in range(state.done, last + 1) if state.inputs else ():
            program = rounds.of_nodes[index]
            taken = [(state.kept if id(t) in state.kept else self._shared)[id(t)] for t in program.inputs]
            results = self._call(rounds.functions[index], *taken, *state.inputs or ())
            own = len(results) - len(program.outputs)
            state.kept = {key: value for key, value in state.kept.items() if rounds.last_uses[key] > index}
            state.kept.update(zip(map(id, program.outputs), results[own:], strict=True))
            state.contributions, state.done = results[:own], index + 1
        return state


def _results(each: _Round) -> list[tf.Tensor]:
    return [*each.added, *(exchange.result for exchange in each.joined)]


def _contributions(each: _Round) -> list[tf.Tensor]:
    return [result.op.inputs[0] for result in _results(each)]


def _carrier(dtype: tf.DType) -> tf.DType:
    """Returns the type in which a value passes between programs.

    A bare call of a TensorFlow function cannot return an int32 that it takes for a shape.
    """
    return tf.int64 if dtype == tf.int32 else dtype


def _as(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _passed(tensor: tf.Tensor) -> tf.Tensor:
    return _as(tensor, _carrier(tensor.dtype))


def _specs(tensors: Sequence[tf.Tensor]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, _carrier(tensor.dtype)) for tensor in tensors]
