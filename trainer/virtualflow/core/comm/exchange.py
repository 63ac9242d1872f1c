"""Adding up the workers' partial sums in the fixed order of `plan.tree`, whatever the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import Rows, Sums, add, joined, span
from virtualflow.core.comm.engine import Engine
from virtualflow.core.comm.flow import ALIGNMENT, Flow, Itinerary, Slice
from virtualflow.core.errors import EngineError
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Routes, Transfer
from virtualflow.core.mapping.tree import blocks, fold
from virtualflow.core.task import MAX_WORD, NO_OVERLAP, Overlap

CHUNK_ELEMENTS = 1 << 20
"""A long vector is gathered in buckets of this size, so that a long transfer can be told from a stuck one."""
GATHER_ELEMENTS = 1 << 16
"""A vector goes whole to every member if none of them then receives more elements than this."""

MemberWords = list[list[int]]
"""Each member's words (small integers, such as a vote to stop), by rank."""


class Exchange(ABC):
    """One member's side of a group's transfers, for one mapping. All members make the same calls in the same order.

    A member brings a partial sum for each block (a whole subtree of virtual nodes) that it holds. Dense vectors go from
    member to member along `plan.routes`, and a subclass moves them. An embedding's rows go to all members.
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
        self._nodes = self._mapping.virtual_nodes
        self._all_blocks = [blocks(self._mapping.nodes(member), self._nodes) for member in range(self._size)]
        self._blocks = self._all_blocks[rank]
        self._has_gpus = bool(tf.config.get_visible_devices("GPU"))
        self.block_count = len(self._blocks)

    def check(self) -> None:
        """Proves with known answers that the members reach each other and agree on their ranks."""
        rank, ranks = self._rank, np.arange(self._size, dtype=np.float32)[:, None].repeat(self._check_width, 1)
        with self._at_engine():
            gathered = self._engine.all_gather(tf.constant(ranks[rank]))
            swapped = self._engine.all_to_all(tf.constant(rank * self._size + ranks))
        self._confirm()
        if not (np.array_equal(gathered, ranks) and np.array_equal(swapped, ranks * self._size + rank)):
            raise EngineError("the new group gave a wrong answer to a known exchange")

    @abstractmethod
    def offer(self, overlap: Overlap, block: int, vectors: dict[int, tf.Tensor]) -> None:
        """Sets some vectors of the next `sum` on their way, if it can. Members need not offer the same."""

    def sum(
        self, partials: Sequence[Sums], words: Sequence[int], overlap: Overlap = NO_OVERLAP
    ) -> tuple[Sums, MemberWords]:
        """Takes the sums of each of this worker's blocks. Returns the totals, and every member's words."""
        columns = list(zip(*partials, strict=True))
        tables = [column for column in columns if isinstance(column[0], Rows)]
        # All members must say as many words, so one with fewer blocks than the most adds zeros.
        spare = [0] * (self._mapping.depth - self.block_count)
        lengths = [length for table in tables for length in [*(rows.indexes.shape[0] for rows in table), *spare]]
        counts = [word for length in lengths for word in divmod(length, MAX_WORD)]
        totals, all_words = self._sum_dense(columns[: len(columns) - len(tables)], [*words, *counts], overlap)
        if tables:
            said = np.array([member[len(words) :] for member in all_words]).reshape(self._size, len(tables), -1, 2)
            totals += map(self._sum_rows, tables, (said @ [MAX_WORD, 1]).swapaxes(0, 1).tolist())
            self._confirm()
        return totals, [member[: len(words)] for member in all_words]

    def share(self, data: bytearray, longest: int) -> list[bytes]:
        """Returns every member's bytes, padded."""
        length = _aligned(longest // 8 + 1)
        shared = self._share(tf.constant(np.frombuffer(data.ljust(8 * length, b"\0"), np.int64)), length)
        self._confirm()
        return [np.asarray(row).tobytes() for row in shared]

    @property
    def _chunk_elements(self) -> int:
        return CHUNK_ELEMENTS

    @abstractmethod
    def _sum_dense(
        self, columns: Sequence[Sequence[tf.Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[tf.Tensor], MemberWords]:
        """Each column holds one vector for each of this member's blocks. Returns their totals, and all words."""

    @abstractmethod
    def _confirm(self) -> None:
        """Raises `EngineError` unless all transfers so far were whole."""

    @cached_property
    def _routed(self) -> Itinerary:
        return Itinerary(Routes(self._mapping), self._rank)

    @cached_property
    def _direct(self) -> Itinerary:
        return Itinerary(Routes(self._mapping, direct=True), self._rank)

    def _new_flow(self, length: int, send: Callable[[Transfer, Slice], None]) -> Flow:
        is_small = length * self._mapping.depth * (self._size - 1) <= GATHER_ELEMENTS
        return Flow(self._direct if is_small else self._routed, length, send)

    def _sum_rows(self, partials: Sequence[Rows], counts: list[list[int]]) -> Rows:
        """Everyone gets all members' rows. `counts` holds the number of rows in each member's blocks."""
        counts = [row[: len(held)] for row, held in zip(counts, self._all_blocks, strict=True)]
        kind = type(partials[0])
        own = kind(*map(joined, zip(*partials, strict=True)))
        most, shape = max(map(sum, counts)), own.values.shape[1:]
        width = math.prod(shape)
        members = zip(
            self._share(own.indexes, _aligned(most)),
            self._share(tf.reshape(own.values, [-1]), _aligned(most * width)),
            strict=True,
        )
        received = (
            (block, kind(span(indexes, at, n), tf.reshape(span(values, at * width, n * width), [n, *shape])))
            for (indexes, values), held, row in zip(members, self._all_blocks, counts, strict=True)
            for block, at, n in zip(held, accumulate(row, initial=0), row, strict=False)
        )
        [(_, total)] = fold(received, self._nodes, add)
        return total

    def _at_engine(self) -> AbstractContextManager[object]:
        """Surrounds what only cuts and joins. Sums stay on the worker's own device, which has its own rounding."""
        return tf.device(self._engine.device) if self._has_gpus else nullcontext()

    def _share(self, vector: tf.Tensor, length: int) -> list[tf.Tensor]:
        """Gathers vectors of unequal lengths, padded to `length`."""
        with self._at_engine():
            if spare := length - vector.shape[0]:
                vector = tf.raw_ops.Pad(input=vector, paddings=[[0, spare]])
            chunks = [self._engine.all_gather(span(vector, start, count)) for start, count in self._chunks(length)]
            return [joined(pieces) for pieces in zip(*chunks, strict=True)]

    def _chunks(self, length: int) -> Iterator[tuple[int, int]]:
        grain = self._size * ALIGNMENT
        full = max(self._chunk_elements // grain, 1) * grain
        for start in range(0, max(length, 1), full):
            yield start, min(full, length - start)
            self._on_transfer()


def _aligned(length: int) -> int:
    """Rounds up, so that each member's part of a gathered vector is cut out without a copy and none is empty."""
    return max(-(-length // ALIGNMENT), 1) * ALIGNMENT
