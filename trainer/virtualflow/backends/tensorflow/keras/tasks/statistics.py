"""Finding what a job records of each training step."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from virtualflow.backends.tensorflow.step.batch import Batch, Leaves
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.sums import Sums, constant, joined
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.task import MAX_WORD, NO_OVERLAP, Group, GroupWrapper, Overlap, StepRecord, Summands, Total

DATA_SAMPLE = 1 << 14
"""Of a longer array, about so many values from all its rows go into the checksum."""


def _checksum(leaves: Leaves, node: int) -> int:
    """Those of a batch's nodes add up to its own."""
    value = node
    for leaf in leaves:
        for part in [leaf] if isinstance(leaf, np.ndarray) else tf.nest.flatten(leaf, expand_composites=True):
            flat = np.asarray(part).ravel()
            if flat.size > DATA_SAMPLE:
                flat = flat[:: flat.size // DATA_SAMPLE | 1]
            value = xxhash.xxh3_64_intdigest(
                repr(flat.tolist()).encode() if flat.dtype.hasobject else flat.tobytes(), value
            )
    return value


def _fetched_together(parts: list[tf.Tensor], scalars: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The float32 parts joined, and the float64 scalars. The host waits for a GPU at each fetch, so there is one."""
    if "GPU" not in scalars.backing_device:
        return np.concatenate([part.numpy() for part in parts]), scalars.numpy()
    halves = tf.raw_ops.Reshape(tensor=tf.bitcast(scalars, tf.float32), shape=constant(-1))
    numbers, row = np.split(joined([halves, *parts]).numpy(), [halves.shape[0]])
    return row, numbers.view(np.float64)


class _Tallied(GroupWrapper):
    """Each member adds a word to its exchanges: the checksum of the data that it has read."""

    def __init__(self, group: Group, batch: Batch) -> None:
        super().__init__(group)
        self.data = 0
        self.batch = replace(batch, node=self._read)
        self._node = batch.node
        self._checksums: dict[int, int] = {}
        self._lock = threading.Lock()

    def _read(self, node: int) -> Leaves:
        leaves = self._node(node)
        if node in self.nodes and node not in self._checksums:
            self._checksums[node] = _checksum(leaves, node)
        return leaves

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        said = [*words, 0] if self.nodes else list(words)

        def tallying(node: int) -> Summands:
            result = compute(node)
            with self._lock:
                said[-1] = sum(list(self._checksums.values())) & MAX_WORD
            return result

        total = self.inner.sum(tallying, said, overlap)
        self.data = sum(member[-1] for member in total.words) & MAX_WORD or 1
        return Total(total.sums, [member[: len(words)] for member in total.words])


class FactFinder:
    def __init__(self, step: CompiledStep, virtual_nodes: int) -> None:
        self.step_statistics = step.step_statistics
        self._step, self._virtual_nodes = step, virtual_nodes
        self._facts: list[StepRecord] = []

    def try_out(self) -> None:
        """So that TensorFlow optimises these graphs now."""
        self.step_statistics.before()
        for phase, measure in zip(self._step.phases, self.step_statistics.of_sums, strict=True):
            measure(*phase.packing.zeros())

    def take(self) -> list[StepRecord]:
        taken, self._facts = self._facts, []
        return taken

    def run(self, number: int, group: Group, batch: Batch, run: Callable[[Group, Batch], Any]) -> Any:
        """`run` takes the step with this number, or returns None."""
        tallied, parts, step = _Tallied(group, batch), self.step_statistics.before(), self._step
        hear, fetch = step.on_sums, step.fetch

        def measure(phase: int, sums: Sums) -> None:
            parts.extend(self.step_statistics.of_sums[phase](*sums))
            hear(phase, sums)

        def fetch_with_the_row(scalars: tf.Tensor) -> np.ndarray:
            row, numbers = _fetched_together(parts, scalars)
            self._keep(number, row[None], [tallied.data])
            return numbers

        step.on_sums, step.fetch = measure, fetch_with_the_row
        try:
            return run(tallied, tallied.batch)
        finally:
            step.on_sums, step.fetch = hear, fetch

    def note_multi_step(self, first: int, leaves: Leaves, rows: np.ndarray) -> None:
        totals = [0] * len(rows)
        for node in range(self._virtual_nodes):
            span = node_examples(leaves[0].shape[1], self._virtual_nodes, node)
            for index, own in enumerate(zip(*(leaf[:, span.start : span.stop] for leaf in leaves), strict=True)):
                totals[index] += _checksum(list(own), node)
        self._keep(first, rows, [total & MAX_WORD or 1 for total in totals])

    def _keep(self, first: int, rows: np.ndarray, data: list[int]) -> None:
        for index, (loss, norm, result, variables) in enumerate(self.step_statistics.read(rows)):
            self._facts.append(StepRecord(first + index, loss, norm, data[index], result, variables))
