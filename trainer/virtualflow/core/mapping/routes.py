"""Who sends what to whom, so that every member ends with the tree's total.

A vector goes through up to four kinds of round:

    merge    Neighbours complete a block that lies across their border, wherever that takes fewer transfers than
             sending its parts on. What is left are the top blocks.
    scatter  The vector is cut into pieces. Each piece's owner gets it of every top block, and finishes the tree.
    pass     An owner that has much to send passes its piece to a member that has little.
    spread   That member sends the piece to all the others.

With a block for each member, only scatter and spread are left, and they send as much as a ring does.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tree import blocks, fold

UNITS_PER_MEMBER = 16
"""Pieces are measured in units, of which a vector has so many for each member."""


class Transfer(NamedTuple):
    """One message between two ranks: a part of the sum of one block."""

    round: int
    sender: int
    receiver: int
    block: range
    """The virtual nodes whose sum is sent."""
    units: range
    """The part of the vector that is sent."""


class Piece(NamedTuple):
    """A part of the vector, with the rank that finishes its sum and the rank that sends that sum to all."""

    units: range
    owner: int
    spreader: int


class _Subtree(NamedTuple):
    block: range
    holders: frozenset[int]
    """The members that can come by its sum in the fewest transfers."""
    transfers: int
    """How many transfers that takes."""
    cost: int
    """The fewest transfers that bring it to an owner, whole or in parts."""
    halves: tuple["_Subtree", ...] = ()


def _joined(left: _Subtree, right: _Subtree) -> _Subtree:
    """Joins two halves by Fitch's rule, which finds the fewest changes of label in a tree."""
    both = left.holders & right.holders
    transfers = left.transfers + right.transfers + (not both)
    cost = min(transfers + 1, left.cost + right.cost)
    block = range(left.block.start, right.block.stop)
    return _Subtree(block, both or left.holders | right.holders, transfers, cost, (left, right))


class Routes:
    """All the transfers of one sum. They follow from the mapping alone, so every member works out the same."""

    def __init__(self, mapping: Mapping, direct: bool = False) -> None:
        """With `direct`, every block goes whole to every member. That takes one round, but more bytes."""
        self.size = len(mapping.counts)
        self.nodes = range(mapping.virtual_nodes)
        self.units = range(UNITS_PER_MEMBER * self.size)
        self.blocks = [blocks(mapping.nodes(rank), len(self.nodes)) for rank in range(self.size)]
        """The blocks that each member sums by itself."""
        self.tops = {block: rank for rank, held in enumerate(self.blocks) for block in held}
        """The rank that holds each block that no merge takes further."""
        self.partners: dict[int, dict[range, range]] = defaultdict(dict)
        """For each member, the blocks that it adds in a merge, each with its other half."""
        self._merges: list[Transfer] = []
        if not direct:
            leaves = ((block, _Subtree(block, frozenset([rank]), 0, 1)) for block, rank in self.tops.items())
            [(_, root)] = fold(leaves, len(self.nodes), _joined)
            self.tops = dict(self._choose_tops(root))
        self.scatter_round = max((merge.round + 1 for merge in self._merges), default=0)
        # Between two members, swapping two blocks sends no more than any other way.
        self.direct = direct or (self.size, len(self.tops)) == (2, 2)

    @cached_property
    def pieces(self) -> list[Piece]:
        """The vector's pieces. Owners are chosen to even out what members receive, and spreaders what they send."""
        units, held = len(self.units), Counter(self.tops.values())
        sent, received = Counter(m.sender for m in self._merges), Counter(m.receiver for m in self._merges)
        owned = _dealt(units, held, lambda rank, n: received[rank] * units + max(len(self.tops) - 2, 1) * n)
        spread = _dealt(
            units,
            range(self.size),
            lambda rank, n: sent[rank] * units + held[rank] * (units - owned[rank]) + (self.size - 1) * n,
        )
        shares = Counter({(rank, rank): count for rank, count in (owned & spread).items()})
        shares.update(zip((owned - spread).elements(), (spread - owned).elements(), strict=True))
        pieces, start = [], 0
        for (owner, spreader), count in sorted(shares.items()):
            pieces.append(Piece(range(start, start + count), owner, spreader))
            start += count
        return pieces

    def transfers(self, rank: int) -> list[Transfer]:
        """Returns what a member sends or receives, in an order that all agree on. A round needs only earlier ones."""
        return sorted((t for t in self._transfers(rank) if t.sender != t.receiver), key=lambda t: t.round)

    def load(self, rank: int) -> tuple[float, float]:
        """Returns how much a member sends and how much it receives, in whole vectors."""
        units: Counter[bool] = Counter()
        for transfer in self.transfers(rank):
            units[transfer.sender == rank] += len(transfer.units)
        return units[True] / len(self.units), units[False] / len(self.units)

    def _transfers(self, rank: int) -> Iterator[Transfer]:
        def receivers(sender: int) -> Iterable[int]:
            return range(self.size) if sender == rank else [rank]

        yield from (merge for merge in self._merges if rank in (merge.sender, merge.receiver))
        first = self.scatter_round
        if self.direct:
            for block, holder in self.tops.items():
                yield from (Transfer(first, holder, member, block, self.units) for member in receivers(holder))
            return
        own = {block: holder for block, holder in self.tops.items() if holder == rank}
        for units, owner, spreader in self.pieces:
            for block, holder in (self.tops if owner == rank else own).items():
                yield Transfer(first, holder, owner, block, units)
            if rank in (owner, spreader):
                yield Transfer(first + 1, owner, spreader, self.nodes, units)
            yield from (Transfer(first + 2, spreader, m, self.nodes, units) for m in receivers(spreader) if m != owner)

    def _choose_tops(self, tree: _Subtree) -> Iterator[tuple[range, int]]:
        if tree.halves and tree.cost == sum(half.cost for half in tree.halves):
            for half in tree.halves:
                yield from self._choose_tops(half)
        else:
            self._merge(tree, holder := min(tree.holders))
            yield tree.block, holder

    def _merge(self, tree: _Subtree, holder: int) -> int:
        """Notes the transfers that bring a block's sum to one of its holders, and returns how many rounds they take."""
        rounds = 0
        for half, other in zip(tree.halves, reversed(tree.halves), strict=True):
            self.partners[holder][half.block] = other.block
            source = holder if holder in half.holders else min(half.holders)
            ready = self._merge(half, source)
            if source != holder:
                self._merges.append(Transfer(ready, source, holder, half.block, self.units))
            rounds = max(rounds, ready + (source != holder))
        return rounds


def _dealt(units: int, ranks: Iterable[int], load: Callable[[int, int], int]) -> Counter[int]:
    """Gives each unit to the member whose `load(rank, units)` is then the least."""
    queue, dealt = sorted((load(rank, 1), rank) for rank in ranks), Counter[int]()
    for _ in range(units):
        rank = queue[0][1]
        dealt[rank] += 1
        heapq.heapreplace(queue, (load(rank, dealt[rank] + 1), rank))
    return dealt
