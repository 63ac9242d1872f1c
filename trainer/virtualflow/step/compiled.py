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

from virtualflow.errors import FatalError
from virtualflow.plan.mapping import node_examples
from virtualflow.step import whole_batch
from virtualflow.step.batch import Batch, Layout, gather
from virtualflow.step.effects import Effects, metric_variables, unique
from virtualflow.step.function import Function, trace
from virtualflow.step.gauge import Gauge, PhaseSums, watchable
from virtualflow.step.graphs import operation_types, refuse_hidden_state
from virtualflow.step.lanes import Lanes
from virtualflow.step.node_function import NodeFunction
from virtualflow.step.node_scope import PLACE, NodeScope, Update
from virtualflow.step.packing import Packing
from virtualflow.step.stages import UNCUT, Stages
from virtualflow.step.streamed_update import StreamedUpdate
from virtualflow.step.streams import Stream
from virtualflow.step.strides import NOTICEABLE, Stride
from virtualflow.step.substitutes import substituted
from virtualflow.step.sums import Sums
from virtualflow.step.update import Scattered, apply_update, dense_rows, summands
from virtualflow.step.update_function import CompiledUpdate
from virtualflow.step.xla import PLAIN, Compiler, call_plainly
from virtualflow.task import Group, Overlap, Total, Waves

Logs = dict[str, Any]
Proceed = Callable[[list[list[int]]], bool]
StepFunction = Callable[[Any, NodeScope], Mapping[str, Any] | None]

Summands = tuple[list[tf.Tensor], list[int]]
"""What a node adds to the sums, and the stage of each gradient at its end."""

LEAST_COMPILED_WAVE = 1 << 23
"""On a GPU the host waits for each wave, and XLA cannot fuse across its end. So there are few."""

_TOTALS = tf.TensorSpec([None], tf.float64)


def node_inputs(batch: Batch, stream: Stream, virtual_nodes: int, node: int) -> list[Any] | None:
    """The place and the data of a node, or None if it has no rows."""
    rows = len(node_examples(batch.rows, virtual_nodes, node))
    if not rows:
        return None
    return [np.array(_place(stream, node, rows, batch.rows), np.int64), *batch.node(node)]


def _place(stream: Stream, node: int, rows: int, batch_rows: int) -> tuple[int, ...]:
    return *stream.at(node).key(), rows, batch_rows, node


def _joined(counts: Any, told: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([counts, *told], dtype=np.float64)


@dataclass
class _Pass:
    """A function that every virtual node runs, and how its results are packed for one exchange."""

    function: NodeFunction
    packing: Packing
    waves: Waves

    def __call__(self, totals: Any, inputs: Sequence[Any]) -> Sums:
        return self.packing.nest(self.function(totals, *inputs))

    @cached_property
    def zeros(self) -> Sums:
        return self.packing.zeros()

    def total(self, group: Group, compute: Callable[[int], Sums], words: Sequence[int], apply: Any = None) -> Total:
        meanwhile = apply.start if isinstance(apply, StreamedUpdate) else None
        return group.sum(compute, words, Overlap(self.waves, meanwhile))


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
    ) -> None:
        """`sample` is as large as one virtual node."""
        self._sample = node_inputs(sample, Stream(()), 1, 0) or []
        self._compiler = compiler
        self._stages = stages
        self._model = model
        self._function = function
        self._layout = layout
        self._virtual_nodes = virtual_nodes
        self._earlier: list[dict[int, tf.Variable]] = []
        self._updates: list[Update] = []
        self._count: _Pass | None = None
        self._whole_functions: list[whole_batch.WholeBatchFunction] = []
        self._gather: NodeFunction | None = None
        self._phases: list[tuple[_Pass, Function | StreamedUpdate | CompiledUpdate]] = []
        self._scalars: list[str] = []
        self._names: list[str] = []
        self._no_totals: Any = np.zeros(0)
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
    def gauge(self) -> Gauge:
        rates = [v for each in self.optimizers for v in each.variables if v.name == "learning_rate"]
        return Gauge(watchable(unique(self._model.weights), rates), self.phases, self._stages)

    @property
    def has_denominators(self) -> bool:
        return any(update.denominator is not None for update in self._updates)

    @property
    def averages_by_rows(self) -> bool:
        """Whether each update is plainly the nodes' gradients, weighted by their rows."""
        return not (self._count or self._gather or self.has_denominators)

    @property
    def _traces(self) -> list[Any]:
        functions = [function for nodes, apply in self._phases for function in (nodes.function, apply)]
        return [function.traced for function in (*functions, *(whole.function for whole in self._whole_functions))]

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
        """For each pass over the virtual nodes, whether XLA compiles it."""
        passes = [nodes.function for nodes in (self._count, *(n for n, _ in self._phases)) if nodes]
        return [function.compiled for function in (self._gather, *passes) if function]

    @property
    def obstacle(self) -> str | None:
        """Why XLA does not compile the virtual node, if it was wanted."""
        return next(filter(None, (nodes.function.obstacle for nodes, _ in self._phases)), None)

    def try_out(self, batch: Batch, lanes: Lanes) -> None:
        if not self._tried:
            lanes.warm(lambda: self.rehearse(batch))
        self._tried = True

    def rehearse(self, batch: Batch) -> None:
        for _ in self.results(batch):
            pass

    def results(self, batch: Batch) -> Iterator[Sums]:
        """Of each phase, for a batch that is not split. Changes nothing."""
        if inputs := node_inputs(batch, Stream(()), 1, 0):
            totals = self._totals_alone(inputs)
            for nodes, _ in self._phases:
                yield nodes(totals, inputs)

    def try_update(self) -> None:
        """Applies a sum of zeros, so that TensorFlow optimises those graphs too. The caller restores `variables`."""
        for nodes, apply in self._phases:
            apply(*nodes.packing.zeros())

    def gradients(self, batch: Batch, stream: Stream) -> list[list[Any]]:
        """For each update, its gradients on a batch that is not split. Changes nothing."""
        inputs = node_inputs(batch, stream, 1, 0) or []
        totals = self._totals_alone(inputs)
        return [
            [gradient for _, gradient in phase.gradients(nodes(totals, inputs))]
            for (nodes, _), phase in zip(self._phases, self.phases, strict=True)
            if phase.update
        ]

    def run(self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed) -> Logs | None:
        """Runs a step, unless `proceed` declines when it sees all members' `words`. If interrupted, changes nothing."""
        counts = self._no_totals
        told: Callable[[int], list[np.ndarray]] | None = None
        agreed = False

        def add(nodes: _Pass, apply: Any = None, phase: int | None = None) -> Sums | None:
            nonlocal agreed

            def compute(node: int) -> Sums:
                if not (inputs := node_inputs(batch, stream, self._virtual_nodes, node)):
                    return nodes.zeros
                sums = nodes(_joined(counts, told(node)) if told else counts, inputs)
                if phase is not None:
                    self.on_node(phase, node, sums)
                return sums

            total = nodes.total(group, compute, words, apply)
            agreed = agreed or proceed(total.words)
            return total.sums if agreed else None

        if self._count:
            if (sums := add(self._count)) is None:
                return None
            counts = sums[1]
        if self._gather:
            inputs = partial(node_inputs, batch, stream, self._virtual_nodes)
            said, pieces = zip(*group.gather(lambda node: (list(words), self._piece(inputs(node)))), strict=True)
            if not (agreed := agreed or proceed(list(said))):
                return None
            rows = [len(node_examples(batch.rows, self._virtual_nodes, node)) for node in range(self._virtual_nodes)]
            told = whole_batch.answers(self._whole_functions, pieces, rows, stream)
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
        if not self._stride or size < self._virtual_nodes:
            return None
        for node in range(self._virtual_nodes):
            rows = node_examples(size, self._virtual_nodes, node)
            stacks.append(np.array([_place(stream, node, len(rows), size) for stream in streams], np.int64))
            stacks += [leaf[:, rows.start : rows.stop] for leaf in leaves]
        if not (results := self._stride(stacks, self.gauge if gauged else None)):
            return None
        return dict(zip(self._scalars, results[0].T.tolist(), strict=True)), results[1]

    @cached_property
    def _stride(self) -> Stride | None:
        (nodes, apply), *later = self._phases
        if later or self._count or self._gather or self._compiler.gpu or self._stages:
            return None
        is_dense = len(nodes.packing.specs) == len(nodes.packing.members)
        is_noticeable = any(NOTICEABLE & operation_types(graph) for graph in self.graphs)
        if nodes.waves or self._names != self._scalars or is_noticeable or not is_dense:
            return None
        return Stride(partial(nodes.function, self._no_totals), apply, self._virtual_nodes, self.variables)

    def _piece(self, inputs: Sequence[Any] | None) -> list[np.ndarray] | None:
        return [np.asarray(tensor) for tensor in self._gather(*inputs)] if inputs and self._gather else None

    def _totals_alone(self, inputs: Sequence[Any]) -> Any:
        """For a node that is the whole batch."""
        counts = self._count(self._no_totals, inputs)[1] if self._count else self._no_totals
        if not self._gather:
            return counts
        told = whole_batch.answers(self._whole_functions, [self._piece(inputs)], [inputs[0][2]], Stream(()))
        return _joined(counts, told(0))

    @cached_property
    def _changed_early(self) -> list[tf.Variable]:
        early = self._updates[: len(self._earlier)]
        return [
            v.value for v in unique(v for update in early for v in (*update.variables, *update.optimizer.variables))
        ]

    def _copy(self, variable: keras.Variable) -> tf.Variable:
        with self._stages.on(self._stages.home(variable)):
            return tf.Variable(variable.value)

    def _call(self, totals: tf.Tensor | None, place: tf.Tensor, leaves: Sequence[Any]) -> tuple[NodeScope, Logs]:
        model = self._model
        known = model.variables, metric_variables(model), self._earlier, self._whole_functions
        with NodeScope(place, totals, *known) as node:
            logs = self._function(self._layout.nest(leaves), node) or {}
        if not isinstance(logs, Mapping):
            raise FatalError(f"A step returned a {type(logs).__name__}. Return a dict of metrics, or nothing.")
        return node, dict(logs)

    def _trace_first_passes(self, node: NodeScope) -> None:
        """Those that find what a traced node has asked for."""
        if node.counts and not self._count:
            self._count = self._trace_pass(lambda _, place, leaves: (self._call(None, place, leaves)[0].counts, []))
        if node.gathered and not self._gather:

            def forwards(place: tf.Tensor, *leaves: Any) -> list[tf.Tensor]:
                with self._stages.tracing(), substituted(self._compiler):
                    return [tensor for tensors in self._call(None, place, leaves)[0].gathered for tensor in tensors]

            self._gather = NodeFunction(forwards, [PLACE], self._layout.specs, self._compiler)
            self._gather.try_compiling(*self._sample)
            plain, (place, *leaves) = Function(self._gather.traced, pure=True), self._sample
            whole_batch.check_rows(*(plain(place, *(gather(x, np.zeros(n, int)) for x in leaves)) for n in (1, 2)))

    def _trace_pass(
        self,
        tensors_of: Callable[[tf.Tensor, tf.Tensor, Sequence[Any]], Summands],
        traced_node: Callable[[], NodeScope] | None = None,
    ) -> _Pass:
        """A pass that takes totals has a `traced_node`."""
        packing: Packing
        tables: dict[int, keras.Variable] = {}
        """By their place among the tensors: those whose gradients leave XLA's function, to be made dense."""

        def virtual_node(compiler: Compiler, totals: tf.Tensor, place: tf.Tensor, *leaves: Any) -> list[Any]:
            nonlocal packing, tables
            with self._stages.tracing(), substituted(compiler):
                tensors, homes = tensors_of(totals, place, leaves)
                dense = [tensor.dense() if isinstance(tensor, Scattered) else tensor for tensor in tensors]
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

        def waves() -> Waves:
            if self._stages:
                return []
            return packing.long_waves(LEAST_COMPILED_WAVE) if self._compiler.fixes_shapes else packing.waves

        def trace_for(compiler: Compiler) -> NodeFunction:
            function = NodeFunction(
                partial(virtual_node, compiler), [_TOTALS, PLACE], self._layout.specs, compiler, finish
            )
            refuse_hidden_state(function.traced.graph, "The model or its step")
            function.hand_over(
                [wave for wave in waves() if not any(i in tables for p in wave for i in packing.members[p])]
            )
            return function

        function = trace_for(self._compiler)
        if traced_node:
            self._trace_first_passes(traced_node())
        if self._compiler.xla:
            totals = self._totals_alone(self._sample) if traced_node else self._no_totals
            function.try_compiling(totals, *self._sample)
        if obstacle := function.obstacle:  # TensorFlow's own kernels are then quicker than what was traced for XLA.
            function = trace_for(replace(self._compiler, xla=False, gpu=True))
            function.obstacle = obstacle
        return _Pass(function, packing, waves())

    def _trace_phase(self) -> bool:
        """Adds the next phase, and tells whether it is the last."""
        index = len(self._phases)
        node: NodeScope
        effects: Effects
        last = False

        def compute(totals: tf.Tensor, place: tf.Tensor, leaves: Sequence[Any]) -> Summands:
            nonlocal node, effects, last
            effects = Effects(self._model, self._virtual_nodes)
            with effects.watch():
                node, logs = self._call(totals, place, leaves)
            last = index + 1 >= len(node.updates) + node.reads_last_update
            tensors = effects.collect(node, logs) if last else []
            homes = []
            for update in node.updates[index : index + 1]:
                tensors += summands(update, repeated=self._compiler.fixes_shapes)
                pairs = zip(update.gradients, update.variables, strict=True)
                homes = [self._stages.home(variable) for gradient, variable in pairs if gradient is not None]
            return tensors, homes

        nodes = self._trace_pass(compute, lambda: node)
        unbuilt = unique(update.optimizer for update in node.updates if not update.optimizer.built)
        for update in node.updates:
            if not update.optimizer.built:
                with keras.name_scope(update.optimizer.name, caller=update.optimizer):
                    update.optimizer.build(update.variables)
        if any(type(optimizer).scale_loss is not keras.Optimizer.scale_loss for optimizer in unbuilt):
            # Until it is built, such an optimizer scales by a constant, and not by the variable that it unscales by.
            nodes = self._trace_pass(compute, lambda: node)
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
        if nodes.waves:
            return StreamedUpdate(apply, specs, nodes.waves, nodes.packing.zeros)
        return Function(trace(apply, specs), pure=False)
