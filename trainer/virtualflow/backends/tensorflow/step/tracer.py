"""Tracing a step function into one function that each virtual node runs, and one that applies their sum.

Both are traced once. The rows, the node's index and its random key are inputs, so neither a resize nor a short batch
traces again. A step that goes on after an update, as a GAN's does, is cut there into phases. Each phase traces the
whole function, showing the code before an update the weights that it saw then, and TensorFlow prunes the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import Layout
from virtualflow.backends.tensorflow.step.functions.empty_selections import allow_no_rows
from virtualflow.backends.tensorflow.step.functions.function import Function, trace
from virtualflow.backends.tensorflow.step.functions.graphs import refuse_hidden_state
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.functions.substitutes import substituted
from virtualflow.backends.tensorflow.step.functions.xla import Compiler, call_plainly
from virtualflow.backends.tensorflow.step.node.effects import Effects, metric_variables, unique
from virtualflow.backends.tensorflow.step.node.node_scope import PLACE, NodeScope, Update
from virtualflow.backends.tensorflow.step.node_inputs import sample_inputs
from virtualflow.backends.tensorflow.step.packing import Packing
from virtualflow.backends.tensorflow.step.phase import Apply, NodePass, Phase, TracedStep
from virtualflow.backends.tensorflow.step.sharding.collectives import Collective
from virtualflow.backends.tensorflow.step.sharding.rounds import Rounds
from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.update.compiled_update import CompiledUpdate
from virtualflow.backends.tensorflow.step.update.gradients import Scattered, apply_update, dense_rows, summands
from virtualflow.core.data.source import Batch
from virtualflow.core.errors import FatalError
from virtualflow.core.task import Buckets

StepFunction = Callable[[Any, NodeScope], Mapping[str, Any] | None]
"""It takes a virtual node's data and its scope, and returns the step's logs."""

_TracedNode = tuple[NodeScope, list[tf.Tensor], list[int]]
"""A node's scope, the tensors that it adds to the sums, and the stage of each of the gradients that end that list."""

LEAST_COMPILED_BUCKET = 1 << 23
"""On a GPU the host waits for each gradient bucket, and XLA cannot fuse across its end. So buckets are large there."""


class StepTracer:
    """Traces one step function, one phase after another."""

    def __init__(
        self,
        model: keras.Model,
        function: StepFunction,
        layout: Layout,
        sample: Batch,
        compiler: Compiler,
        stages: Stages,
        divided: bool,
    ) -> None:
        """`sample` has as many rows as one virtual node, and is used to try XLA."""
        self._model = model
        self._function = function
        self._layout = layout
        self._sample = sample_inputs(sample)
        self._compiler = compiler
        self._stages = stages
        self._traced = TracedStep(divided)

    def trace(self) -> TracedStep:
        """Returns the step's functions. Raises `Indivisible` if it was to be divided among nodes, and cannot be."""
        while not self._trace_phase():
            pass
        return self._traced

    def _copy(self, variable: keras.Variable) -> tf.Variable:
        with self._stages.on(self._stages.home(variable)):
            return tf.Variable(variable.value)

    def _call(self, place: tf.Tensor, leaves: Sequence[Any]) -> tuple[NodeScope, dict[str, Any]]:
        known = self._model.variables, metric_variables(self._model), self._traced.earlier_weights
        with NodeScope(place, leaves, self._traced.divided, *known) as node:
            logs = self._function(self._layout.nest(leaves), node) or {}
        if not isinstance(logs, Mapping):
            raise FatalError(f"A step returned a {type(logs).__name__}. Return a dict of metrics, or nothing.")
        return node, dict(logs)

    def _trace_pass(self, tensors_of: Callable[[tf.Tensor, Sequence[Any]], _TracedNode]) -> NodePass:
        packing: Packing
        exchanges: list[Collective]
        first_place: tf.Tensor
        tables: dict[int, keras.Variable] = {}
        """The tables whose gradients leave XLA's function to be made dense, by their place among the tensors."""

        def virtual_node(compiler: Compiler, place: tf.Tensor, *leaves: Any) -> list[Any]:
            nonlocal packing, tables, exchanges, first_place
            with self._stages.tracing(), substituted(compiler):
                node, tensors, homes = tensors_of(place, leaves)
                dense = [tensor.dense() if isinstance(tensor, Scattered) else tensor for tensor in tensors]
            exchanges = node.partitioner.finish(tf.nest.flatten(dense))
            allow_no_rows()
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

        def trace_for(compiler: Compiler) -> NodePass:
            data = self._layout.specs
            function = NodeFunction(partial(virtual_node, compiler), [PLACE], data, compiler, finish)
            refuse_hidden_state(function.traced.graph, "The model or its step")
            rounds = None
            if exchanges:
                rounds = Rounds(function.traced, exchanges, first_place, data, compiler, finish, self._stages)
            nodes = NodePass(function, packing, buckets(), rounds)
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

    def _try_compiling(self, nodes: NodePass) -> str | None:
        """Tries XLA on the sample, and returns the reason why it cannot be used, if there is one."""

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
        index = len(self._traced.phases)
        node: NodeScope
        effects: Effects
        last = False

        def compute(place: tf.Tensor, leaves: Sequence[Any]) -> _TracedNode:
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
        self._traced.updates = node.updates
        updates = node.updates[index : index + 1]
        for update in updates:
            if not last:
                self._traced.earlier_weights.append(
                    {id(variable): self._copy(variable) for variable in update.variables}
                )

        @self._stages.tracing()
        def apply(xla: Any, *sums: Any) -> list[tf.Tensor]:
            tensors = iter(nodes.packing.unpack(sums))
            logs = {}
            if last:
                effects.apply(tensors)
                logs = effects.logs(tensors)
            else:
                for variable in updates[0].variables:
                    self._traced.earlier_weights[index][id(variable)].assign(variable.value)
            for update in updates:
                apply_update(update, tensors, xla)
            # One vector is fetched faster than many scalars.
            names = self._traced.log_names = sorted(logs)
            self._traced.scalar_log_names = [name for name in names if logs[name].shape.rank == 0]
            scalars = [tf.cast(logs.pop(name), tf.float64) for name in self._traced.scalar_log_names]
            return [tf.convert_to_tensor(scalars, tf.float64), *(logs[name] for name in sorted(logs))]

        function = self._trace_update(apply, nodes, updates)
        self._traced.phases.append(Phase(nodes, function, next(iter(updates), None), effects if last else None))
        return last

    def _trace_update(self, apply: Callable[..., Any], nodes: NodePass, updates: list[Update]) -> Apply:
        specs = nodes.packing.specs
        if self._compiler.fixes_shapes:
            lengths = [length for update in updates for length in dense_rows(update)]
            return CompiledUpdate(partial(apply, "all"), specs, lengths, self._compiler)
        # XLA's function must keep to one device.
        apply = partial(apply, "none" if self._stages else "large variables")
        return Function(trace(apply, specs), pure=False)
