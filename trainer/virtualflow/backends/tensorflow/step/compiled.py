"""Running a traced step on a group of workers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.graphs import operation_types
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.functions.xla import Compiler
from virtualflow.backends.tensorflow.step.multi_step import NOTICEABLE, MultiStep
from virtualflow.backends.tensorflow.step.node.effects import unique
from virtualflow.backends.tensorflow.step.node_inputs import node_inputs, node_place, sample_inputs
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.backends.tensorflow.step.phase import NodePass, TracedStep
from virtualflow.backends.tensorflow.step.sharding.rounds import Inputs
from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.step_statistics import StepStatistics
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core import runtime
from virtualflow.core.data.source import Batch
from virtualflow.core.executor import Executor
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Overlap

Logs = dict[str, Any]
Proceed = Callable[[list[list[int]]], bool]
"""It sees every member's control words, and says whether the step is to go on."""


class CompiledStep:
    """A training or test step, ready to run on any group of workers that shares its virtual nodes."""

    def __init__(
        self, model: keras.Model, traced: TracedStep, virtual_nodes: int, compiler: Compiler, stages: Stages
    ) -> None:
        self.phases = traced.phases
        self.divided = traced.divided
        self.check_settings: Callable[[bool], None] = lambda is_first_update: None
        """The step's owner sets this to a check that no setting has changed which was traced as a constant."""
        self._model = model
        self._traced = traced
        self._virtual_nodes = virtual_nodes
        self._compiler = compiler
        self._stages = stages
        self._is_warm = False

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return unique(update.optimizer for update in self._traced.updates)

    @cached_property
    def step_statistics(self) -> StepStatistics:
        return StepStatistics(unique(self._model.weights), self.optimizers, self.phases, self._stages)

    @property
    def rounds(self) -> int:
        """How often the nodes wait for each other, besides once for each update."""
        return sum(len(phase.nodes.rounds.rounds) for phase in self.phases if phase.nodes.rounds)

    @property
    def _traces(self) -> list[Any]:
        return [function.traced for phase in self.phases for function in (phase.nodes.function, phase.apply)]

    @property
    def variables(self) -> list[tf.Variable]:
        """Every variable that the step reads or writes, whoever owns it."""
        copies = {id(copy) for weights in self._traced.earlier_weights for copy in weights.values()}
        return unique(v for traced in self._traces for v in traced.variables if id(v) not in copies)

    @property
    def graphs(self) -> list[tf.Graph]:
        return [traced.graph for traced in self._traces]

    @property
    def compiled(self) -> list[bool]:
        """Whether XLA compiles the virtual node, for each phase."""
        return [all(program.compiled for program in phase.nodes.programs) for phase in self.phases]

    @property
    def obstacle(self) -> str | None:
        """The reason why XLA does not compile the virtual node, if it was wanted."""
        return next(filter(None, (phase.nodes.function.obstacle for phase in self.phases)), None)

    def warm_up(self, sample: Batch, executor: Executor) -> None:
        """Makes a dry run on each device, so that TensorFlow optimises the graphs now."""
        if not self._is_warm:
            executor.warm(lambda: self.dry_run(sample))
        self._is_warm = True

    def warm_up_update(self) -> None:
        """Applies a sum of zeros, so that TensorFlow optimises those graphs too. The caller restores `variables`."""
        for phase in self.phases:
            phase.apply(*phase.packing.zeros())

    def dry_run(self, sample: Batch) -> None:
        for _ in self.results(sample):
            pass

    def results(self, sample: Batch) -> Iterator[Sums]:
        """Runs the sample as one virtual node, changing nothing, and yields the results of each phase."""
        if inputs := sample_inputs(sample):
            for phase in self.phases:
                yield phase.nodes.alone(inputs)

    def run(
        self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed, observer: StepObserver
    ) -> Logs | None:
        """Runs a step, unless `proceed` declines when it sees all members' `words`. If interrupted, changes nothing."""
        inputs = partial(node_inputs, batch, stream, self._virtual_nodes, divided=self.divided)
        agreed = False

        def agree(said: list[list[int]]) -> bool:
            nonlocal agreed
            agreed = agreed or proceed(said)
            return agreed

        def add(nodes: NodePass, index: int) -> Sums | None:
            results_of: Callable[[int], list[tf.Tensor]] | None = _in_one_go(nodes.function, inputs, group)
            if nodes.rounds:
                first = node_place(stream, 0, len(node_examples(batch.rows, self._virtual_nodes, 0)), batch.rows)
                results_of = nodes.rounds.run(group, inputs, np.array(first, np.int64), words, agree)
            if results_of is None:
                return None

            def compute(node: int) -> Sums:
                if not (results := results_of(node)):
                    return nodes.zeros
                observer.on_node(index, node, sums := nodes.packing.nest(results))
                return sums

            with nodes.programs[-1].same_weights():
                total = group.sum(compute, words, Overlap(nodes.buckets))
            return total.sums if agree(total.words) else None

        undo = [(variable, tf.identity(variable)) for variable in self._changed_early]
        try:
            for index, phase in enumerate(self.phases):
                if (sums := add(phase.nodes, index)) is None:
                    return None
                observer.on_sums(index, sums)
                scalars, *others = phase.apply(*sums)
        except BaseException:
            for variable, value in undo:
                variable.assign(value)
            raise
        numbers, arrays = iter(observer.fetch(scalars).tolist()), iter(others)
        names, scalar_names = self._traced.log_names, self._traced.scalar_log_names
        return {name: next(numbers) if name in scalar_names else next(arrays).numpy() for name in names}

    def run_many(
        self, leaves: Sequence[np.ndarray], streams: Sequence[Stream], with_statistics: bool
    ) -> tuple[dict[str, list[float]], np.ndarray] | None:
        """Runs a step for each stream in one call, on a worker that is alone. The leaves' first axis counts the steps.

        Returns the steps' logs and their rows of step statistics, which are empty unless they were asked for. Returns
        None, having changed nothing, if the steps must be run one by one.
        """
        size, stacks = leaves[0].shape[1], []
        if not self._multi_step or size < self._virtual_nodes:
            return None
        for node in range(self._virtual_nodes):
            rows = node_examples(size, self._virtual_nodes, node)
            stacks.append(np.array([node_place(stream, node, len(rows), size) for stream in streams], np.int64))
            stacks += [leaf[:, rows.start : rows.stop] for leaf in leaves]
        if not (results := self._multi_step(stacks, self.step_statistics if with_statistics else None)):
            return None
        return dict(zip(self._traced.scalar_log_names, results[0].T.tolist(), strict=True)), results[1]

    @cached_property
    def _multi_step(self) -> MultiStep | None:
        nodes = self.phases[0].nodes
        if (
            len(self.phases) > 1
            or nodes.rounds
            or self._compiler.gpu
            or self._stages
            or self.divided != (self._virtual_nodes > 1)
        ):
            return None
        is_dense = len(nodes.packing.specs) == len(nodes.packing.members)
        is_noticeable = any(NOTICEABLE & operation_types(graph) for graph in self.graphs)
        if nodes.buckets or self._traced.log_names != self._traced.scalar_log_names or is_noticeable or not is_dense:
            return None
        return MultiStep(nodes.function, self.phases[0].apply, self._virtual_nodes, self.variables)

    @cached_property
    def _changed_early(self) -> list[tf.Variable]:
        """The variables that all phases but the last write, and that an interrupted step must therefore restore."""
        early = self._traced.updates[: len(self._traced.earlier_weights)]
        return [
            v.value for v in unique(v for update in early for v in (*update.variables, *update.optimizer.variables))
        ]


def _in_one_go(function: NodeFunction, inputs: Inputs, group: Group) -> Callable[[int], list[tf.Tensor]]:
    """Returns what gives a node's results, or none if it has no rows. A device's later nodes join its upload."""
    calls: dict[int, Callable[[], list[tf.Tensor]]] = {}

    def arguments_from(node: int) -> Iterator[list[Any]]:
        for each in chain([node], runtime.current().executor.following(node, group.nodes)):
            if not (arguments := inputs(each)):
                return
            yield arguments

    def results(node: int) -> list[tf.Tensor]:
        if node not in calls:
            calls.update(enumerate(function.ready(arguments_from(node)), node))
        return calls.pop(node, list)()

    return results
