"""One member's part in adding up vectors along `mapping.routes`, whatever moves them."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from virtualflow.core.backend import Tensor, Tensors
from virtualflow.core.mapping.routes import Routes, Transfer
from virtualflow.core.mapping.tally import Tally, pairing

ALIGNMENT = 16
"""Vectors are cut at multiples of this many elements, where a framework can do so without copying them."""


class Slice(NamedTuple):
    """A run of a vector's elements."""

    vector: Tensor
    start: int
    length: int


Send = Callable[[Transfer, Slice], None]


class Itinerary:
    """The sends, receives and additions that the routes ask of one member, for any vector."""

    def __init__(self, routes: Routes, rank: int) -> None:
        self.routes = routes
        transfers = routes.transfers(rank)
        self.rounds = max(transfer.round for transfer in transfers) + 1
        self.receives = [transfer for transfer in transfers if transfer.receiver == rank]
        self.block_sends: dict[range, list[Transfer]] = defaultdict(list)
        self.piece_sends: dict[range, list[Transfer]] = defaultdict(list)
        for transfer in (transfer for transfer in transfers if transfer.sender == rank):
            is_piece = transfer.round > routes.scatter_round
            (self.piece_sends[transfer.units] if is_piece else self.block_sends[transfer.block]).append(transfer)
        self.merging = routes.partners[rank]
        self.finishing = pairing(tuple(routes.tops), len(routes.nodes)).partners
        self.pieces = [routes.units] if routes.direct else [piece.units for piece in routes.pieces]
        self.owned = self.pieces if routes.direct else [piece.units for piece in routes.pieces if piece.owner == rank]


class Flow:
    """One vector's way through one member.

    The member calls `put` with its own blocks' sums and `receive` with what arrives, in any order. The flow calls
    `send` for each slice as soon as that is made, and is done when `total` is set.
    """

    def __init__(self, tensors: Tensors, itinerary: Itinerary, length: int, send: Send) -> None:
        self._tensors = tensors
        self.total: Tensor | None = None
        self.length = length
        self.rounds = itinerary.rounds
        self._itinerary = itinerary
        self._send = send
        self._unit = -(-length // (len(itinerary.routes.units) * ALIGNMENT)) * ALIGNMENT
        self._merging = Tally[None, Tensor](itinerary.merging, tensors.add, self._pass_block_on)
        self._finishing = Tally[range, Tensor](itinerary.finishing, tensors.add, self._pass_pieces_on)
        self._pieces: dict[range, Tensor] = {}
        self._wanted = [units for units in itinerary.pieces if self.elements(units)]
        self.receives = [transfer for transfer in itinerary.receives if self.elements(transfer.units)]

    def elements(self, units: range) -> range:
        """Returns the elements in these units. The last pieces of a short vector have none, and do not travel."""
        return range(self.length)[units.start * self._unit : units.stop * self._unit]

    def put(self, block: range, vector: Tensor) -> None:
        """Takes the sum of one of this member's own blocks."""
        self.dtype = self._tensors.dtype(vector)
        if self.length:
            self._merging.put(block, {None: vector})
        else:  # Nothing travels, so nothing would ever arrive.
            self.total = vector

    def receive(self, transfer: Transfer, vector: Tensor) -> None:
        """Takes what has arrived by one of the transfers in `receives`."""
        scatter = self._itinerary.routes.scatter_round
        if transfer.round < scatter:
            self.put(transfer.block, vector)
        elif transfer.round == scatter:
            self._finishing.put(transfer.block, {transfer.units: vector})
        else:
            self._pass_pieces_on(transfer.block, {transfer.units: vector})

    def close(self) -> Tensor:
        """Returns the total, and ends its reference cycles, so that its tensors need not wait for the collector."""
        del self._merging, self._finishing
        return self.total

    def _pass_block_on(self, block: range, sums: dict[None, Tensor]) -> None:
        [vector] = sums.values()
        for transfer in self._itinerary.block_sends.get(block, ()):
            if elements := self.elements(transfer.units):
                self._send(transfer, Slice(vector, elements.start, len(elements)))
        if block in self._itinerary.routes.tops:
            owned = {units: elements for units in self._itinerary.owned if (elements := self.elements(units))}
            pieces = {units: self._tensors.cut(vector, part.start, len(part)) for units, part in owned.items()}
            self._finishing.put(block, pieces)

    def _pass_pieces_on(self, _: range, pieces: dict[range, Tensor]) -> None:
        for units, piece in pieces.items():
            for transfer in self._itinerary.piece_sends.get(units, ()):
                self._send(transfer, Slice(piece, 0, len(self.elements(units))))
        self._pieces |= pieces
        if len(self._pieces) == len(self._wanted):
            whole = [self._pieces.pop(units) for units in self._wanted]
            # A direct sum is new and is sent nowhere, so it needs no copy.
            self.total = whole[0] if self._itinerary.routes.direct and whole else self._tensors.join(whole)


class PairFlow:
    """Does what a `Flow` does where there are only two blocks, on CPUs: the members swap them, and both add.

    That takes far less Python, and the sum can take the place of one of the two.
    """

    def __init__(self, tensors: Tensors, itinerary: Itinerary, length: int, send: Send) -> None:
        self.total: Tensor | None = None
        self.receives = itinerary.receives
        self._tensors, self._itinerary, self._length, self._send = tensors, itinerary, length, send

    def elements(self, units: range) -> range:
        return range(self._length)

    def put(self, block: range, vector: Tensor) -> None:
        self.own, self._is_left = vector, block.start == 0
        if self._length:
            self._send(self._itinerary.block_sends[block][0], Slice(vector, 0, self._length))
        else:
            self.total = vector

    def receive(self, transfer: Transfer, vector: Tensor) -> None:
        self.add(vector, spare=vector)

    def add(self, theirs: Tensor, spare: Tensor | None) -> None:
        """Sets `total`, which may overwrite `spare`. It keeps nothing else of the other member's vector."""
        left, right = (self.own, theirs) if self._is_left else (theirs, self.own)
        self.total = self._tensors.add(left, right, spare)

    def close(self) -> Tensor:
        return self.total
