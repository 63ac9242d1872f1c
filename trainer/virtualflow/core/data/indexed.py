"""Batches of examples that are read by their index, so that a worker reads only its own virtual nodes' examples."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import numpy as np

from virtualflow.core.data.leaves import Leaves, checksum
from virtualflow.core.data.order import Order
from virtualflow.core.data.source import Batch, SourceState
from virtualflow.core.data.table import Indexes, Table, evenly_spaced
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream


class Indexed:
    """A `Source` over a `Table`. A batch depends only on its pass and its index, so nothing ever has to be replayed.

    `Order` says what `shuffle` means.
    """

    state: SourceState | None = None
    endless = False

    def __init__(self, table: Table, batch_size: int, shuffle: bool | str, stream: Stream, virtual_nodes: int) -> None:
        if not len(table):
            raise FatalError("The data has no examples. Check its path, and validation_split.")
        self.layout = table.layout
        self.batch_size = batch_size
        self._order = Order(len(table), batch_size, shuffle, stream)
        self.batches: int | None = self._order.batches
        self.size = f"{len(table)} examples"
        self.checksums: dict[str, str] = {}
        self._table = table
        self._stream = stream
        self._virtual_nodes = virtual_nodes
        self._reader = ThreadPoolExecutor(1, "virtualflow-input")
        self._fetched: dict[tuple[int, int, int], Future[Leaves]] = {}

    def sample(self, rows: int) -> Leaves:
        return self._table.take(evenly_spaced(len(self._table), rows), Stream(()))

    def read(self, pass_index: int, index: int, nodes: range) -> Batch:
        indexes = self._order.indexes(pass_index, index)
        take = partial(self._take, indexes, pass_index, index)
        if self._table.in_memory:
            return Batch(len(indexes), take, lambda: self._checksum, indexes=indexes)
        following = (pass_index, index + 1) if index + 1 != self.batches else (pass_index + 1, 0)
        current = self._fetch(pass_index, index, nodes)
        self._fetched = current | self._fetch(*following, nodes)

        def of_node(node: int) -> Leaves:
            return (current.get((pass_index, index, node)) or self._reader.submit(take, node)).result()

        return Batch(len(indexes), of_node, lambda: self._checksum, indexes=indexes)

    def read_many(self, pass_index: int, index: int, most: int) -> Leaves | None:
        """Returns up to `most` batches along a new first axis, never including the last of the pass.

        Returns None unless there are at least two, and they are plain arrays in memory.
        """
        count = min(most, (self.batches or 0) - 1 - index)
        if not self._table.in_memory or count < 2:
            return None
        indexes = np.concatenate([self._order.indexes(pass_index, each) for each in range(index, index + count)])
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
        table = self._table.untransformed()
        return checksum(table.take(evenly_spaced(len(table), 256 if table.in_memory else 32), Stream(())))

    def _fetch(self, pass_index: int, index: int, nodes: range) -> dict[tuple[int, int, int], Future[Leaves]]:
        indexes = self._order.indexes(pass_index, index)
        return {
            (pass_index, index, node): self._fetched.get((pass_index, index, node))
            or self._reader.submit(self._take, indexes, pass_index, index, node)
            for node in nodes
            if node < len(indexes)
        }

    def _take(self, indexes: Indexes, pass_index: int, index: int, node: int) -> Leaves:
        rows = node_examples(len(indexes), self._virtual_nodes, node)
        return self._table.take(indexes[rows.start : rows.stop], self._stream.at(pass_index, index, node))
