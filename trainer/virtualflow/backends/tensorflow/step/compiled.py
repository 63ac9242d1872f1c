"""A step function, compiled as one function that each virtual node runs and one that applies their sum.

Both are traced once. The rows, the node's index and its random key are inputs, so neither a resize nor a short batch
traces again. A step that goes on after an update, as a GAN's does, is cut there into phases. Each phase traces the
whole function, showing the code before an update the weights that it saw then, and TensorFlow prunes the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import Batch, Layout, joined
from virtualflow.backends.tensorflow.step.executor import Executor
from virtualflow.backends.tensorflow.step.functions.function import Function, trace
from virtualflow.backends.tensorflow.step.functions.graphs import operation_types, refuse_hidden_state
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.functions.substitutes import substituted
from virtualflow.backends.tensorflow.step.functions.xla import PLAIN, Compiler, call_plainly
from virtualflow.backends.tensorflow.step.multi_step import NOTICEABLE, MultiStep
from virtualflow.backends.tensorflow.step.node.effects import Effects, metric_variables, unique
from virtualflow.backends.tensorflow.step.node.node_scope import PLACE, NodeScope, Update
from virtualflow.backends.tensorflow.step.packing import Packing
from virtualflow.backends.tensorflow.step.sharding.collectives import Collective
from virtualflow.backends.tensorflow.step.sharding.rounds import Rounds
from virtualflow.backends.tensorflow.step.stages import UNCUT, Stages
from virtualflow.backends.tensorflow.step.step_statistics import PhaseSums, StepStatistics, watchable
from virtualflow.backends.tensorflow.step.streamed_update import StreamedUpdate
from virtualflow.backends.tensorflow.step.streams import Stream
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.backends.tensorflow.step.update.compiled_update import CompiledUpdate
from virtualflow.backends.tensorflow.step.update.gradients import Scattered, apply_update, dense_rows, summands
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.task import Buckets, Group, Overlap, Total

Logs = dict[str, Any]
Proceed = Callable[[list[list[int]]], bool]
StepFunction = Callable[[Any, NodeScope], Mapping[str, Any] | None]

Summands = tuple[NodeScope, list[tf.Tensor], list[int]]
"""A traced node, what it adds to the sums, and the stage of each gradient at its end."""

LEAST_COMPILED_BUCKET = 1 << 23
"""On a GPU the host waits for each wave, and XLA cannot fuse across its end. So there are few."""


def node_inputs(batch: Batch, stream: Stream, virtual_nodes: int, node: int, divided: bool = True) -> list[Any] | None:
    """The place and the data of a node, or None if it has no rows. Unless `divided`, the first node has them all."""
    rows = len(node_examples(batch.rows, virtual_nodes, node))
    if not rows:
        return None
    leaves = batch.node(node)  # The job's record of the data takes each node's rows from the worker that has the node.
    if not divided:
        if node:
            return None
        rows, leaves = batch.rows, joined([leaves, *map(batch.node, range(1, min(virtual_nodes, batch.rows)))])
    return [np.array(_place(stream, node, rows, batch.rows), np.int64), *leaves]


def _place(stream: Stream, node: int, rows: int, batch_rows: int) -> tuple[int, ...]:
    return *stream.at(node).key(), rows, batch_rows, node


@dataclass
class _Pass:
    """A function that every virtual node runs, and how its results are packed for one exchange."""

    function: NodeFunction
    packing: Packing
    buckets: Buckets
    rounds: Rounds | None
    """Runs in place of `function`, if the nodes must exchange something before their results."""

    @property
    def programs(self) -> list[NodeFunction]:
        return self.rounds.functions if self.rounds else [self.function]

    def alone(self, inputs: list[Any]) -> Sums:
        """For a node that is the whole batch."""
        return self.packing.nest(self.rounds.alone(inputs) if self.rounds else self.function(*inputs))

    @cached_property
    def zeros(self) -> Sums:
        return self.packing.zeros()

    def total(self, group: Group, compute: Callable[[int], Sums], words: Sequence[int], apply: Any = None) -> Total:
        meanwhile = apply.start if isinstance(apply, StreamedUpdate) else None
        return group.sum(compute, words, Overlap(self.buckets, meanwhile))


class CompiledStep:
    def __init__(
        self,
        model: keras.Model,
        function: StepFunction,
        layout: Layout,
        virtual_nodes: int,
        sample: Batch,
        compiler: Compiler = PLAIN,
        stages: Stages = UNCUT,
        divided: bool = True,
    ) -> None:
        """`sample` is as large as one virtual node. Raises `Indivisible` if the step cannot be `divided`."""
        self.divided = divided and virtual_nodes > 1
        self._sample = node_inputs(sample, Stream(()), 1, 0) or []
        self._compiler = compiler
        self._stages = stages
        self._model = model
        self._function = function
        self._layout = layout
        self._virtual_nodes = virtual_nodes
        self._earlier: list[dict[int, tf.Variable]] = []
        self._updates: list[Update] = []
        self._phases: list[tuple[_Pass, Function | StreamedUpdate | CompiledUpdate]] = []
        self._scalars: list[str] = []
        self._names: list[str] = []
        self._tried = False
        self.phases: list[PhaseSums] = []
        self.on_node: Callable[[int, int, Sums], None] = lambda phase, node, sums: None
        self.on_sums: Callable[[int, Sums], None] = lambda phase, sums: None
        """Called before they are applied, though variables may already have changed."""
        self.fetch: Callable[[tf.Tensor], np.ndarray] = lambda scalars: scalars.numpy()
        self.check_settings: Callable[[bool], None] = lambda is_first_update: None
        """Sees to it that a change of what was traced as a constant does not go unnoticed."""
        while not self._trace_phase():
            pass

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return unique(update.optimizer for update in self._updates)

    @cached_property
    def step_statistics(self) -> StepStatistics:
        rates = [v for each in self.optimizers for v in each.variables if v.name == "learning_rate"]
        return StepStatistics(watchable(unique(self._model.weights), rates), self.phases, self._stages)

    @property
    def rounds(self) -> int:
        """How often the nodes wait for each other, besides once for each update."""
        return sum(len(nodes.rounds.rounds) for nodes, _ in self._phases if nodes.rounds)

    @property
    def _traces(self) -> list[Any]:
        return [function.traced for nodes, apply in self._phases for function in (nodes.function, apply)]

    @property
    def variables(self) -> list[tf.Variable]:
        """Every variable that the step reads or writes, whoever owns it."""
        copies = {id(copy) for weights in self._earlier for copy in weights.values()}
        return unique(v for traced in self._traces for v in traced.variables if id(v) not in copies)

    @property
    def graphs(self) -> list[tf.Graph]:
        return [traced.graph for traced in self._traces]

    @property
    def compiled(self) -> list[bool]:
        """For each phase, whether XLA compiles the virtual node."""
        return [all(program.compiled for program in nodes.programs) for nodes, _ in self._phases]

    @property
    def obstacle(self) -> str | None:
        """Why XLA does not compile the virtual node, if it was wanted."""
        return next(filter(None, (nodes.function.obstacle for nodes, _ in self._phases)), None)

    def try_out(self, batch: Batch, executor: Executor) -> None:
        if not self._tried:
            executor.warm(lambda: self.rehearse(batch))
        self._tried = True

    def rehearse(self, batch: Batch) -> None:
        for _ in self.results(batch):
            pass

    def results(self, batch: Batch) -> Iterator[Sums]:
        """Of each phase, for a batch that is not split. Changes nothing."""
        if inputs := node_inputs(batch, Stream(()), 1, 0):
            for nodes, _ in self._phases:
                yield nodes.alone(inputs)

    def try_update(self) -> None:
        """Applies a sum of zeros, so that TensorFlow optimises those graphs too. The caller restores `variables`."""
        for nodes, apply in self._phases:
            apply(*nodes.packing.zeros())

    def run(self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed) -> Logs | None:
        """Runs a step, unless `proceed` declines when it sees all members' `words`. If interrupted, changes nothing."""
        inputs = partial(node_inputs, batch, stream, self._virtual_nodes, divided=self.divided)
        agreed = False

        def agree(said: list[list[int]]) -> bool:
            nonlocal agreed
            agreed = agreed or proceed(said)
            return agreed

        def add(nodes: _Pass, apply: Any, phase: int) -> Sums | None:
            def in_one_go(node: int) -> list[tf.Tensor]:
                return nodes.function(*given) if (given := inputs(node)) else []

            results_of: Callable[[int], list[tf.Tensor]] | None = in_one_go
            if nodes.rounds:
                first = _place(stream, 0, len(node_examples(batch.rows, self._virtual_nodes, 0)), batch.rows)
                results_of = nodes.rounds.run(group, inputs, np.array(first, np.int64), words, agree)
            if results_of is None:
                return None

            def compute(node: int) -> Sums:
                if not (results := results_of(node)):
                    return nodes.zeros
                self.on_node(phase, node, sums := nodes.packing.nest(results))
                return sums

            total = nodes.total(group, compute, words, apply)
            return total.sums if agree(total.words) else None

        undo = [(variable, tf.identity(variable)) for variable in self._changed_early]
        try:
            for phase, (nodes, apply) in enumerate(self._phases):
                try:
                    if (sums := add(nodes, apply, phase)) is None:
                        return None
                    self.on_sums(phase, sums)
                    scalars, *others = apply(*sums)
                finally:
                    if isinstance(apply, StreamedUpdate):
                        apply.cancel()
        except BaseException:
            for variable, value in undo:
                variable.assign(value)
            raise
        numbers, arrays = iter(self.fetch(scalars).tolist()), iter(others)
        return {name: next(numbers) if name in self._scalars else next(arrays).numpy() for name in self._names}

    def run_many(
        self, leaves: Sequence[np.ndarray], streams: Sequence[Stream], gauged: bool = False
    ) -> tuple[dict[str, list[float]], np.ndarray] | None:
        """On a worker that is alone: a step for each stream, and each batch along the leaves' first axis.

        Returns their logs and, if `gauged`, rows for the gauge. Or None, having changed nothing, if they must
        run one by one.
        """
        size, stacks = leaves[0].shape[1], []
        if not self._multi_step or size < self._virtual_nodes:
            return None
        for node in range(self._virtual_nodes):
            rows = node_examples(size, self._virtual_nodes, node)
            stacks.append(np.array([_place(stream, node, len(rows), size) for stream in streams], np.int64))
            stacks += [leaf[:, rows.start : rows.stop] for leaf in leaves]
        if not (results := self._multi_step(stacks, self.step_statistics if gauged else None)):
            return None
        return dict(zip(self._scalars, results[0].T.tolist(), strict=True)), results[1]

    @cached_property
    def _multi_step(self) -> MultiStep | None:
        (nodes, apply), *later = self._phases
        if later or nodes.rounds or self._compiler.gpu or self._stages or self.divided != (self._virtual_nodes > 1):
            return None
        is_dense = len(nodes.packing.specs) == len(nodes.packing.members)
        is_noticeable = any(NOTICEABLE & operation_types(graph) for graph in self.graphs)
        if nodes.buckets or self._names != self._scalars or is_noticeable or not is_dense:
            return None
        return MultiStep(nodes.function, apply, self._virtual_nodes, self.variables)

    @cached_property
    def _changed_early(self) -> list[tf.Variable]:
        early = self._updates[: len(self._earlier)]
        return [
            v.value for v in unique(v for update in early for v in (*update.variables, *update.optimizer.variables))
        ]

    def _copy(self, variable: keras.Variable) -> tf.Variable:
        with self._stages.on(self._stages.home(variable)):
            return tf.Variable(variable.value)

    def _call(self, place: tf.Tensor, leaves: Sequence[Any]) -> tuple[NodeScope, Logs]:
        known = self._model.variables, metric_variables(self._model), self._earlier
        with NodeScope(place, leaves, self.divided, *known) as node:
            logs = self._function(self._layout.nest(leaves), node) or {}
        if not isinstance(logs, Mapping):
            raise FatalError(f"A step returned a {type(logs).__name__}. Return a dict of metrics, or nothing.")
        return node, dict(logs)

    def _trace_pass(self, tensors_of: Callable[[tf.Tensor, Sequence[Any]], Summands]) -> _Pass:
        packing: Packing
        exchanges: list[Collective]
        first_place: tf.Tensor
        tables: dict[int, keras.Variable] = {}
        """By their place among the tensors: those whose gradients leave XLA's function, to be made dense."""

        def virtual_node(compiler: Compiler, place: tf.Tensor, *leaves: Any) -> list[Any]:
            nonlocal packing, tables, exchanges, first_place
            with self._stages.tracing(), substituted(compiler):
                node, tensors, homes = tensors_of(place, leaves)
                dense = [tensor.dense() if isinstance(tensor, Scattered) else tensor for tensor in tensors]
            exchanges = node.partitioner.finish(tf.nest.flatten(dense))
            first_place = node.partitioner.collectives.first_place
            packing = Packing(dense, self._stages, homes)
            tables = {i: t.table for i, t in enumerate(tensors) if isinstance(t, Scattered) and compiler.xla}
            parts = [(tensors[i].indexes, tensors[i].values) if i in tables else each for i, each in enumerate(dense)]
            return packing.pack(parts, unready=tables)

        def finish(call: Callable[..., Any], tensors: Callable[[], Any]) -> Any:
            results = list(call(tensors))
            for place in (place for place, result in enumerate(results) if isinstance(result, list)):
                pairs = zip(packing.members[place], results[place], strict=True)
                members = [Scattered(each[0], each[1], tables[i]).dense() if i in tables else each for i, each in pairs]
                results[place] = (call if len(members) > 1 else call_plainly)(partial(packing.vector, place), members)
            return results

        def buckets() -> Buckets:
            if self._stages:
                return []
            return packing.long_buckets(LEAST_COMPILED_BUCKET) if self._compiler.fixes_shapes else packing.buckets

        def trace_for(compiler: Compiler) -> _Pass:
            data = self._layout.specs
            function = NodeFunction(partial(virtual_node, compiler), [PLACE], data, compiler, finish)
            refuse_hidden_state(function.traced.graph, "The model or its step")
            rounds = None
            if exchanges:
                rounds = Rounds(function.traced, exchanges, first_place, data, compiler, finish, self._stages)
            nodes = _Pass(function, packing, buckets(), rounds)
            nodes.programs[-1].hand_over(
                [bucket for bucket in buckets() if not any(i in tables for p in bucket for i in packing.members[p])]
            )
            return nodes

        nodes = trace_for(self._compiler)
        if obstacle := self._compiler.xla and self._try_compiling(nodes):
            # TensorFlow's own kernels are then quicker than what was traced for XLA.
            nodes = trace_for(replace(self._compiler, xla=False, gpu=True))
            nodes.function.obstacle = obstacle
        return nodes

    def _try_compiling(self, nodes: _Pass) -> str | None:
        """Returns the obstacle, if there is one."""

        def tried(function: NodeFunction, *arguments: Any) -> list[tf.Tensor]:
            function.try_compiling(*arguments)
            return function(*arguments)

        if not nodes.rounds:
            nodes.function.try_compiling(*self._sample)
        elif obstacle := self._compiler.obstacle(nodes.function.traced):
            return obstacle
        else:
            nodes.rounds.alone(self._sample, tried)
        return next(filter(None, (program.obstacle for program in nodes.programs)), None)

    def _trace_phase(self) -> bool:
        """Adds the next phase, and tells whether it is the last."""
        index = len(self._phases)
        node: NodeScope
        effects: Effects
        last = False

        def compute(place: tf.Tensor, leaves: Sequence[Any]) -> Summands:
            nonlocal node, effects, last
            effects = Effects(self._model)
            with effects.watch():
                node, logs = self._call(place, leaves)
            last = index + 1 >= len(node.updates) + node.reads_last_update
            tensors = effects.collect(node, logs) if last else []
            homes = []
            for update in node.updates[index : index + 1]:
                tensors += summands(update, repeated=self._compiler.fixes_shapes)
                pairs = zip(update.gradients, update.variables, strict=True)
                homes = [self._stages.home(variable) for gradient, variable in pairs if gradient is not None]
            return node, tensors, homes

        nodes = self._trace_pass(compute)
        unbuilt = unique(update.optimizer for update in node.updates if not update.optimizer.built)
        for update in node.updates:
            if not update.optimizer.built:
                with keras.name_scope(update.optimizer.name, caller=update.optimizer):
                    update.optimizer.build(update.variables)
        if any(type(optimizer).scale_loss is not keras.Optimizer.scale_loss for optimizer in unbuilt):
            # Until it is built, such an optimizer scales by a constant, and not by the variable that it unscales by.
            nodes = self._trace_pass(compute)
        self._updates = node.updates
        updates = node.updates[index : index + 1]
        for update in updates:
            if not last:
                self._earlier.append({id(variable): self._copy(variable) for variable in update.variables})

        @self._stages.tracing()
        def apply(xla: Any, *sums: Any) -> list[tf.Tensor]:
            tensors = iter(nodes.packing.unpack(sums))
            logs = {}
            if last:
                effects.apply(tensors)
                logs = effects.logs(tensors)
            else:
                for variable in updates[0].variables:
                    self._earlier[index][id(variable)].assign(variable.value)
            for update in updates:
                apply_update(update, tensors, xla)
            # One vector is fetched faster than many scalars.
            self._names = sorted(logs)
            self._scalars = [name for name in self._names if logs[name].shape.rank == 0]
            scalars = [tf.cast(logs.pop(name), tf.float64) for name in self._scalars]
            return [tf.convert_to_tensor(scalars, tf.float64), *(logs[name] for name in sorted(logs))]

        self.phases.append(PhaseSums(nodes.packing, next(iter(updates), None), effects if last else None))
        self._phases.append((nodes, self._trace_update(apply, nodes, updates)))
        return last

    def _trace_update(
        self, apply: Callable[..., Any], nodes: _Pass, updates: list[Update]
    ) -> Function | StreamedUpdate | CompiledUpdate:
        specs = nodes.packing.specs
        if self._compiler.fixes_shapes:
            lengths = [length for update in updates for length in dense_rows(update)]
            return CompiledUpdate(partial(apply, "all"), specs, lengths, self._compiler)
        # XLA's function must keep to one device.
        apply = partial(apply, "none" if self._stages else "large variables")
        if nodes.buckets:
            return StreamedUpdate(apply, specs, nodes.buckets, nodes.packing.zeros)
        return Function(trace(apply, specs), pure=False)
