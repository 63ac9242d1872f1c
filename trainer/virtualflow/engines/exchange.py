"""Adding up the workers' partial sums, in buckets."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import tensorflow as tf

from virtualflow.engines.all_reduce import ALIGNMENT, AllReduce, BucketTotal, MemberWords, padded
from virtualflow.engines.engine import Engine
from virtualflow.engines.flow import Flow, Itinerary, Stretch
from virtualflow.errors import EngineError
from virtualflow.plan.mapping import Mapping
from virtualflow.plan.routes import Routes, Transfer
from virtualflow.step.sums import Rows, Sums, beside, joined, span
from virtualflow.task import MAX_WORD, NO_OVERLAP, Overlap

# TensorFlow leaks the buffers of an aborted transfer, so a transfer is kept small.
BUCKET_ELEMENTS = 1 << 20
GATHER_ELEMENTS = 1 << 16


class Exchange:
    """One member's side of a group's transfers, for one mapping. All members make the same calls in the same order.

    By itself it adds dense vectors as release 0.2.0 does, in collective operations. See `RoutedExchange`.
    """

    _check_width = 1

    def __init__(
        self, engine: Engine, mapping: Mapping, rank: int, on_transfer: Callable[[], None], exact: bool = True
    ) -> None:
        """If not `exact`, a worker has one partial sum, whatever its virtual nodes."""
        self._engine = engine
        self._rank = rank
        self._on_transfer = on_transfer
        self._exact = exact
        self._size = len(mapping.counts)
        self._mapping = mapping if exact else Mapping.even(self._size, self._size)
        self._all_reduce = AllReduce(engine, self._mapping, rank)
        self.block_count = len(self._all_reduce.blocks[rank])

    def check(self) -> None:
        """Proves with known answers that the members reach each other and agree on their ranks."""
        rank, ranks = self._rank, np.arange(self._size, dtype=np.float32)[:, None].repeat(self._check_width, 1)
        with self._all_reduce.at_engine():
            gathered = self._engine.all_gather(tf.constant(ranks[rank]))
            swapped = self._engine.all_to_all(tf.constant(rank * self._size + ranks))
        self._confirm()
        if not (np.array_equal(gathered, ranks) and np.array_equal(swapped, ranks * self._size + rank)):
            raise EngineError("the new group gave a wrong answer to a known exchange")

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, tf.Tensor]) -> None:
        """This exchange starts only in `sum`."""

    def sum(
        self, partials: Sequence[Sums], words: Sequence[int], overlap: Overlap = NO_OVERLAP
    ) -> tuple[Sums, MemberWords]:
        """Takes the sums of each of this worker's blocks. Returns the totals, and every member's words."""
        columns = list(zip(*partials, strict=True))
        tables = [padded(column, self._all_reduce.depth) for column in columns if isinstance(column[0], Rows)]
        counts = [word for table in tables for rows in table for word in divmod(rows.indexes.shape[0], MAX_WORD)]
        totals, all_words = self._sum_dense(columns[: len(columns) - len(tables)], [*words, *counts], overlap)
        if tables:
            said = np.array([member[len(words) :] for member in all_words]).reshape(self._size, len(tables), -1, 2)
            totals += map(self._sum_rows, tables, (said @ [MAX_WORD, 1]).swapaxes(0, 1).tolist())
            self._confirm()
        return totals, [member[: len(words)] for member in all_words]

    def share(self, data: bytearray, longest: int) -> list[bytes]:
        """Returns every member's bytes, padded."""
        length = _rounded_up(longest // 8 + 1)
        shared = self._share(tf.constant(np.frombuffer(data.ljust(8 * length, b"\0"), np.int64)), length)
        self._confirm()
        return [np.asarray(row).tobytes() for row in shared]

    @property
    def _bucket_elements(self) -> int:
        return BUCKET_ELEMENTS

    def _sum_dense(
        self, columns: Sequence[Sequence[tf.Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[tf.Tensor], MemberWords]:
        """The words ride along with the first vector."""
        total, all_words = self._sum_vectors(columns[0], words)
        return [total, *(self._sum_vectors(column, ())[0] for column in columns[1:])], all_words

    def _confirm(self) -> None:
        """Raises unless all transfers so far were whole. Through host memory, one that has returned was."""

    def _sum_vectors(self, partials: Sequence[tf.Tensor], words: Sequence[int]) -> tuple[tf.Tensor, MemberWords]:
        length = partials[0].shape[0]
        algorithm, pieces = self._algorithm(length), []
        with beside(partials[0]):
            for start, count in self._buckets(length):
                total, all_words = algorithm(
                    [span(p, start, count) for p in partials], words if start + count == length else ()
                )
                pieces += total
            return joined(pieces), all_words

    def _algorithm(self, length: int) -> Callable[[list[tf.Tensor], Sequence[int]], BucketTotal]:
        all_reduce, size = self._all_reduce, self._size
        if not self._exact and self._engine.has_all_reduce:
            return all_reduce.reduce
        # Between two members with a block each, gathering sends no more than any other algorithm.
        if length * all_reduce.depth * (size - 1) <= GATHER_ELEMENTS or (size, all_reduce.depth) == (2, 1):
            return all_reduce.gather
        return all_reduce.scatter

    def _sum_rows(self, partials: Sequence[Rows], counts: list[list[int]]) -> Rows:
        """Everyone gets all members' rows. `counts` holds the number of rows in each member's blocks."""
        counts = [row[: len(held)] for row, held in zip(counts, self._all_reduce.blocks, strict=True)]
        kind = type(partials[0])
        own = kind(*map(joined, zip(*partials[: self.block_count], strict=True)))
        most, shape = max(map(sum, counts)), own.values.shape[1:]
        width = math.prod(shape)
        members = zip(
            self._share(own.indexes, _rounded_up(most)),
            self._share(tf.reshape(own.values, [-1]), _rounded_up(most * width)),
            strict=True,
        )
        received = [
            [
                kind(
                    span(indexes, start, count), tf.reshape(span(values, start * width, count * width), [count, *shape])
                )
                for start, count in zip(np.cumsum([0, *row]).tolist(), row, strict=False)
            ]
            for (indexes, values), row in zip(members, counts, strict=True)
        ]
        return self._all_reduce.finish_tree(received)

    def _share(self, vector: tf.Tensor, length: int) -> list[tf.Tensor]:
        """Gathers vectors of unequal lengths, padded to `length`."""
        with self._all_reduce.at_engine():
            if spare := length - vector.shape[0]:
                vector = tf.raw_ops.Pad(input=vector, paddings=[[0, spare]])
            buckets = [self._engine.all_gather(span(vector, start, count)) for start, count in self._buckets(length)]
            return [joined(pieces) for pieces in zip(*buckets, strict=True)]

    def _buckets(self, length: int) -> Iterator[tuple[int, int]]:
        grain = self._size * ALIGNMENT
        full = max(self._bucket_elements // grain, 1) * grain
        for start in range(0, max(length, 1), full):
            yield start, min(full, length - start)
            self._on_transfer()


class RoutedExchange(Exchange):
    """Dense vectors go from member to member, along `plan.routes`. Subclasses move them."""

    @cached_property
    def _routed(self) -> Itinerary:
        return Itinerary(Routes(self._mapping), self._rank)

    @cached_property
    def _direct(self) -> Itinerary:
        return Itinerary(Routes(self._mapping, direct=True), self._rank)

    @property
    def _blocks(self) -> list[range]:
        return self._all_reduce.blocks[self._rank]

    def _itinerary(self, length: int) -> Itinerary:
        is_small = length * self._mapping.depth * (self._size - 1) <= GATHER_ELEMENTS
        return self._direct if is_small else self._routed

    def _new_flow(self, length: int, send: Callable[[Transfer, Stretch], None]) -> Flow:
        return Flow(self._itinerary(length), length, send)


def _rounded_up(length: int) -> int:
    """To one of a few lengths, because each new shape costs TensorFlow's collectives a key."""
    grain = max(ALIGNMENT, 1 << max(length.bit_length() - 4, 0))
    return max(-(-length // grain), 1) * grain
