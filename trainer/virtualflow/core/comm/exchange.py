"""Adding up the workers' partial sums in the fixed order of `mapping.tree`, whatever moves them.

Each engine has a subclass of `Exchange`, and `connector.py` chooses the engine for a group.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from virtualflow.core import summands
from virtualflow.core.backend import Backend, Tensor
from virtualflow.core.comm.flow import ALIGNMENT, Flow, Itinerary, Send
from virtualflow.core.errors import EngineError
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Routes
from virtualflow.core.mapping.tree import blocks, fold
from virtualflow.core.summands import Rows
from virtualflow.core.task import MAX_WORD, NO_OVERLAP, Overlap, Summands

GATHER_ELEMENTS = 1 << 16
"""A vector goes whole to every member if none of them then receives more elements than this."""

MemberWords = list[list[int]]
"""Each member's words (small integers, such as a vote to stop), in the order of the ranks."""


class Exchange(ABC):
    """One member's side of a group's transfers, for one mapping.

    All members make the same calls in the same order, and each call may raise `EngineError`. A member brings a partial
    sum for each block (a whole subtree of virtual nodes) that it holds. Dense vectors go from member to member along
    `mapping.routes`, and a subclass moves them. An embedding's rows go to all members.
    """

    wants_offers = True
    """Whether `offer` gains time. It does not if all that a transfer takes is the core that computes."""

    def __init__(self, backend: Backend, mapping: Mapping, rank: int, on_transfer: Callable[[], None]) -> None:
        """`on_transfer` is called whenever a long transfer has made progress, so that it is not taken for stuck."""
        self._tensors, self._devices, self._exact = backend.tensors, backend.devices, backend.exact
        self._rank = rank
        self._on_transfer = on_transfer
        self._size = len(mapping.counts)
        # Where sums need not be exact, a worker brings one, whatever its virtual nodes.
        self._mapping = mapping if self._exact else Mapping.even(self._size, self._size)
        self._nodes = self._mapping.virtual_nodes
        self._all_blocks = [blocks(self._mapping.nodes(member), self._nodes) for member in range(self._size)]
        self._blocks = self._all_blocks[rank]

    def check(self) -> None:
        """Proves with known answers that the members reach each other and agree on their ranks."""
        if not self._gives_known_answers():
            raise EngineError("the new group gave a wrong answer to a known exchange")

    @abstractmethod
    def offer(self, overlap: Overlap, block: int, vectors: dict[int, Tensor]) -> None:
        """Sets some vectors of the next `sum` on their way, if it can. Members need not offer the same.

        Any thread may call it, but only one at a time.
        """

    def sum(
        self, partials: Sequence[Summands], words: Sequence[int], overlap: Overlap = NO_OVERLAP
    ) -> tuple[Summands, MemberWords]:
        """Takes the sums of each of this worker's blocks. Returns the totals, and every member's words."""
        columns = list(zip(*partials, strict=True))
        tables = [column for column in columns if isinstance(column[0], Rows)]
        # All members must send as many words, so one with fewer blocks than the most adds zeros.
        spare = [0] * (self._mapping.depth - len(self._blocks))
        lengths = [length for table in tables for length in [*(rows.indexes.shape[0] for rows in table), *spare]]
        counts = [word for length in lengths for word in divmod(length, MAX_WORD)]
        totals, all_words = self._sum_dense(columns[: len(columns) - len(tables)], [*words, *counts], overlap)
        if tables:
            said = np.array([member[len(words) :] for member in all_words]).reshape(self._size, len(tables), -1, 2)
            totals += map(self._sum_rows, tables, (said @ [MAX_WORD, 1]).swapaxes(0, 1).tolist())
            self._confirm()
        return totals, [member[: len(words)] for member in all_words]

    @abstractmethod
    def share_words(self, words: Sequence[int]) -> MemberWords:
        """Returns every member's words, with no sum beside them."""

    def share(self, data: bytearray, longest: int) -> list[bytes]:
        """Returns every member's bytes, padded. None has more than `longest`."""
        length = _aligned(longest // 8 + 1)
        shared = self._gather(self._tensors.from_host(np.frombuffer(data.ljust(8 * length, b"\0"), np.int64)), length)
        self._confirm()
        return [self._tensors.to_host(row).tobytes() for row in shared]

    @abstractmethod
    def _gives_known_answers(self) -> bool:
        """Makes transfers whose results are known, and returns whether they were right."""

    @abstractmethod
    def _sum_dense(
        self, columns: Sequence[Sequence[Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[Tensor], MemberWords]:
        """Each column holds one vector for each of this member's blocks. Returns their totals, and all words."""

    @abstractmethod
    def _gather(self, vector: Tensor, length: int) -> list[Tensor]:
        """Returns each member's vector, perhaps followed by padding. None is longer than `length`."""

    @abstractmethod
    def _confirm(self) -> None:
        """Raises `EngineError` unless all transfers so far were whole."""

    @cached_property
    def _routed(self) -> Itinerary:
        return Itinerary(Routes(self._mapping), self._rank)

    @cached_property
    def _direct(self) -> Itinerary:
        return Itinerary(Routes(self._mapping, direct=True), self._rank)

    def _new_flow(self, length: int, send: Send) -> Flow:
        is_small = length * self._mapping.depth * (self._size - 1) <= GATHER_ELEMENTS
        return Flow(self._tensors, self._direct if is_small else self._routed, length, send)

    def _sum_rows(self, partials: Sequence[Rows], counts: list[list[int]]) -> Rows:
        """Sends this member's rows to all, and adds up everyone's. `counts` has the rows in each member's blocks."""
        cut, reshape = self._tensors.cut, self._tensors.reshape
        counts = [row[: len(held)] for row, held in zip(counts, self._all_blocks, strict=True)]
        kind = type(partials[0])
        own = kind(*map(self._tensors.join, zip(*partials, strict=True)))
        most, shape = max(map(sum, counts)), own.values.shape[1:]
        width = math.prod(shape)
        members = zip(
            self._gather(own.indexes, _aligned(most)),
            self._gather(reshape(own.values, [-1]), _aligned(most * width)),
            strict=True,
        )
        received = (
            (block, kind(cut(indexes, at, n), reshape(cut(values, at * width, n * width), [n, *shape])))
            for (indexes, values), held, row in zip(members, self._all_blocks, counts, strict=True)
            for block, at, n in zip(held, accumulate(row, initial=0), row, strict=False)
        )
        [(_, total)] = fold(received, self._nodes, partial(summands.add, self._tensors))
        return total

    def _chunks(self, length: int, longest: int) -> Iterator[tuple[int, int]]:
        """Yields the start and the length of each chunk of a vector. A chunk has at most about `longest` elements."""
        grain = self._size * ALIGNMENT
        full = max(longest // grain, 1) * grain
        for start in range(0, max(length, 1), full):
            yield start, min(full, length - start)
            self._on_transfer()


def _aligned(length: int) -> int:
    """Rounds up, so that each member's part of a gathered vector is cut out without a copy and none is empty."""
    return max(-(-length // ALIGNMENT), 1) * ALIGNMENT
