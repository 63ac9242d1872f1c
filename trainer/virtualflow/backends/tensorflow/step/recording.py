"""Running a training step so that it leaves a `StepRecord`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.compiled import CompiledStep, Logs
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.backends.tensorflow.step.step_statistics import StepStatistics
from virtualflow.backends.tensorflow.step.sums import Sums, constant, joined
from virtualflow.core.audit.data_checksum import ChecksummingGroup, batch_checksum, node_checksum
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.source import Batch
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.task import Group, StepRecord


def _arrays(leaves: Sequence[Any]) -> Iterator[np.ndarray]:
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            yield leaf
        else:
            yield from map(np.asarray, tf.nest.flatten(leaf, expand_composites=True))


def _fetched_together(parts: list[tf.Tensor], scalars: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float32 parts joined, and the float64 scalars, in one fetch. The host waits for a GPU at each."""
    if "GPU" not in scalars.backing_device:
        return np.concatenate([part.numpy() for part in parts]), scalars.numpy()
    halves = tf.raw_ops.Reshape(tensor=tf.bitcast(scalars, tf.float32), shape=constant(-1))
    numbers, row = np.split(joined([halves, *parts]).numpy(), [halves.shape[0]])
    return row, numbers.view(np.float64)


class _RowObserver(StepObserver):
    """Collects one step's row of statistics, and passes what it hears on to another observer."""

    row: np.ndarray

    def __init__(self, statistics: StepStatistics, other: StepObserver) -> None:
        self._statistics, self._other = statistics, other
        self._parts = statistics.before()

    def on_node(self, phase: int, node: int, sums: Sums) -> None:
        self._other.on_node(phase, node, sums)

    def on_sums(self, phase: int, sums: Sums) -> None:
        self._parts += self._statistics.of_sums[phase](*sums)
        self._other.on_sums(phase, sums)

    def fetch(self, scalar_logs: tf.Tensor) -> np.ndarray:
        self.row, numbers = _fetched_together(self._parts, scalar_logs)
        return numbers


class Recording:
    """The records of one call's training steps, which it keeps until the core takes them."""

    def __init__(self, step: CompiledStep, virtual_nodes: int) -> None:
        self.statistics = step.step_statistics
        """The owner replaces this when it traces the step again."""
        self._virtual_nodes = virtual_nodes
        self._records: list[StepRecord] = []

    def take(self) -> list[StepRecord]:
        taken, self._records = self._records, []
        return taken

    def run(
        self, number: int, run: Callable[..., Logs | None], group: Group, batch: Batch, observer: StepObserver
    ) -> Logs | None:
        """Calls `run` with the other arguments, and records it as the step with this number unless it returns None."""
        checksumming, measuring = ChecksummingGroup(group), _RowObserver(self.statistics, observer)

        def read(node: int) -> Leaves:
            checksumming.note_rows(node, _arrays(leaves := batch.node(node)))
            return leaves

        logs = run(checksumming, replace(batch, node=read), observer=measuring)
        if logs is not None:
            self._records += self.statistics.reader.records(number, measuring.row[None], [checksumming.checksum])
        return logs

    def note_multi_step(self, first: int, leaves: Leaves, rows: np.ndarray) -> None:
        """Records steps that have run in one call. The first axis of `leaves` and of `rows` counts the steps."""
        of_nodes = []
        for node in range(self._virtual_nodes):
            span = node_examples(leaves[0].shape[1], self._virtual_nodes, node)
            steps = zip(*(leaf[:, span.start : span.stop] for leaf in leaves), strict=True)
            of_nodes.append([node_checksum(_arrays(own), node) for own in steps])
        self._records += self.statistics.reader.records(
            first, rows, list(map(batch_checksum, zip(*of_nodes, strict=True)))
        )
