"""Data in which any example can be read by its index, so that a worker reads only its own virtual nodes' examples."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from virtualflow.backends.tensorflow.step.batch import Batch, Layout, Leaves, Past, checksum
from virtualflow.backends.tensorflow.step.streams import Stream
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples

Indexes = NDArray[np.int64]


class Table(Protocol):
    """Examples that can be read in any order."""

    layout: Layout
    in_memory: bool
    """Whether reading is too quick to be worth a thread."""

    def __len__(self) -> int: ...

    def take(self, indexes: Indexes, stream: Stream) -> Leaves:
        """Reads some examples as a batch. Any augmentation draws from `stream`."""

    def checksums(self) -> list[str]:
        """Returns one for each leaf's values before any transform, or none if they differ at each reading."""


def evenly_spaced(size: int, count: int) -> Indexes:
    """Indexes from all over the data, which may be sorted by class or by length."""
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)


class Indexed:
    """A `Source` over a `Table`. A batch depends only on its turn and index, so nothing has to be replayed."""

    past: Past | None = None
    endless = False

    def __init__(self, table: Table, batch_size: int, shuffle: bool | str, stream: Stream, virtual_nodes: int) -> None:
        if not len(table):
            raise FatalError("The data has no examples. Check its path, and validation_split.")
        self.layout = table.layout
        self.batch_size = batch_size
        self.batches: int | None = math.ceil(len(table) / batch_size)
        self.size = f"{len(table)} examples"
        self.checksums: dict[str, str] = {}
        self._table = table
        self._shuffle = shuffle
        self._stream = stream
        self._virtual_nodes = virtual_nodes
        self._order: tuple[int, Indexes] | None = None
        self._reader = ThreadPoolExecutor(1, "virtualflow-input")
        self._fetched: dict[tuple[int, int, int], Future[Leaves]] = {}

    def sample(self, rows: int) -> Leaves:
        return self._table.take(evenly_spaced(len(self._table), rows), Stream(()))

    def read(self, turn: int, index: int, nodes: range) -> Batch:
        indexes = self._indexes(turn, index)
        take = partial(self._take, indexes, turn, index)
        if self._table.in_memory:
            return Batch(len(indexes), take, lambda: self._checksum, indexes=indexes)
        following = (turn, index + 1) if index + 1 != self.batches else (turn + 1, 0)
        current = self._fetch(turn, index, nodes)
        self._fetched = current | self._fetch(*following, nodes)

        def of_node(node: int) -> Leaves:
            return (current.get((turn, index, node)) or self._reader.submit(take, node)).result()

        return Batch(len(indexes), of_node, lambda: self._checksum, indexes=indexes)

    def read_many(self, turn: int, index: int, most: int) -> Leaves | None:
        """Batches along a new first axis, short of the turn's last. None unless they are plain arrays in memory."""
        count = min(most, (self.batches or 0) - 1 - index)
        if not self._table.in_memory or count < 2:
            return None
        indexes = np.concatenate([self._indexes(turn, each) for each in range(index, index + count)])
        leaves = self._table.take(indexes, self._stream)
        if any(leaf.dtype.kind == "O" for leaf in leaves):
            return None
        return [leaf.reshape(count, self.batch_size, *leaf.shape[1:]) for leaf in leaves]

    def ends_after(self, index: int) -> bool:
        for future in self._fetched.values():
            future.exception()
        return index + 1 == self.batches

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    @cached_property
    def _checksum(self) -> int:
        # No two workers read the same example in a step, so they compare a sample instead.
        # It is taken before any transform, whose rounding may differ between processors.
        table = getattr(self._table, "untransformed", self._table)
        return checksum(table.take(evenly_spaced(len(table), 256 if table.in_memory else 32), Stream(())))

    def _fetch(self, turn: int, index: int, nodes: range) -> dict[tuple[int, int, int], Future[Leaves]]:
        indexes = self._indexes(turn, index)
        return {
            (turn, index, node): self._fetched.get((turn, index, node))
            or self._reader.submit(self._take, indexes, turn, index, node)
            for node in nodes
            if node < len(indexes)
        }

    def _take(self, indexes: Indexes, turn: int, index: int, node: int) -> Leaves:
        rows = node_examples(len(indexes), self._virtual_nodes, node)
        return self._table.take(indexes[rows.start : rows.stop], self._stream.at(turn, index, node))

    def _indexes(self, turn: int, index: int) -> Indexes:
        start = index * self.batch_size
        stop = min(start + self.batch_size, len(self._table))
        if not self._shuffle:
            return np.arange(start, stop)
        if self._shuffle == "batch":
            return start + self._stream.at("order", turn, index).permutation(stop - start)
        if self._order is None or self._order[0] != turn:
            self._order = turn, self._stream.at("order", turn).permutation(len(self._table))
        return self._order[1][start:stop]
