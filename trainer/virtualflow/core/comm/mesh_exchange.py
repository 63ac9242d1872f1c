"""The exchange through host memory. Each vector leaves as soon as it is made, if that gains time."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from virtualflow.core.backend import Backend, Tensor, Tensors
from virtualflow.core.comm.exchange import Exchange, MemberWords
from virtualflow.core.comm.flow import Flow, PairFlow, Send, Slice
from virtualflow.core.comm.mesh import Mesh, Payload
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Transfer
from virtualflow.core.task import NO_OVERLAP, Overlap

CHUNK_ELEMENTS = 1 << 20
"""A long vector is gathered in chunks of this many elements, so that a long transfer can be told from a stuck one."""

_LABEL = struct.Struct("<5I")  # It holds the vector, the round, the block's first node, the first unit and the part.
_NUMBER = struct.Struct("<q")
_WORDS = b"words"


class MeshExchange(Exchange):
    """Moves tensors over a `Mesh` that has been formed."""

    def __init__(
        self, mesh: Mesh, backend: Backend, mapping: Mapping, rank: int, on_transfer: Callable[[], None]
    ) -> None:
        super().__init__(backend, mapping, rank, on_transfer)
        self._mesh = mesh
        self._backend = backend
        self.wants_offers = mesh.sends_in_background or backend.devices.cuda is not None
        self._summation: _Summation | None = None

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, Tensor]) -> None:
        summation = self._summation = self._summation or self._new_summation(overlap)
        for index, vector in vectors.items():
            summation.put(index, self._blocks[block], vector)
        if not self._routed.routes.direct:  # Otherwise nobody waits for what this member has received.
            summation.collect()

    def share_words(self, words: Sequence[int]) -> MemberWords:
        return self._sum_dense([], words, NO_OVERLAP)[1]

    def _gives_known_answers(self) -> bool:
        rank, size = self._rank, self._size
        received = dict(self._mesh.swap(lambda other: memoryview(_NUMBER.pack(rank * size + other))))
        return all(each.read() == _NUMBER.pack(other * size + rank) for other, each in received.items())

    def _gather(self, vector: Tensor, length: int) -> list[Tensor]:
        own = self._tensors.to_host(vector)
        gathered = {
            rank: self._tensors.empty_on_host((length,), own.dtype) for rank in range(self._size) if rank != self._rank
        }
        for start, count in self._chunks(length, CHUNK_ELEMENTS):
            chunk = own[start : start + count].view(np.uint8).data  # No padding travels.
            for rank, payload in self._mesh.swap(lambda _, chunk=chunk: chunk):  # type: ignore[misc]
                size = min(payload.size, count * own.itemsize)
                payload.read_into(gathered[rank][1][start * own.itemsize :][:size].data)
        return [gathered[rank][0] if rank in gathered else vector for rank in range(self._size)]

    def _sum_dense(
        self, columns: Sequence[Sequence[Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[Tensor], MemberWords]:
        summation, self._summation = self._summation or self._new_summation(overlap), None
        for index, column in enumerate(columns):
            for block, vector in zip(self._blocks, column, strict=True):
                summation.put(index, block, vector)
        summation.say(words)
        try:
            return self._await(summation)
        finally:
            for flow in summation.flows.values():
                flow.close()

    def _confirm(self) -> None:
        """ZeroMQ delivers a message whole or not at all, so there is nothing to prove."""

    def _new_summation(self, overlap: Overlap) -> "_Summation":
        is_pair = self._size == 2 and self._mapping.depth == 1 and not self._devices.cuda
        new_flow = partial(PairFlow, self._tensors, self._direct) if is_pair else self._new_flow
        return _Summation(self._mesh, self._backend, new_flow, overlap.in_place)

    def _await(self, summation: "_Summation") -> tuple[list[Tensor], MemberWords]:
        flows = summation.flows
        while True:
            while summation.collect():
                self._on_transfer()
            has_all = len(summation.words) == self._size and all(flow.total is not None for flow in flows.values())
            if has_all and not self._mesh.has_unsent:
                return [flows[i].total for i in range(len(flows))], [w for _, w in sorted(summation.words.items())]
            self._mesh.wait()


class _Summation:
    """The transfers of one sum."""

    def __init__(
        self, mesh: Mesh, backend: Backend, new_flow: Callable[[int, Send], Flow | PairFlow], in_place: bool
    ) -> None:
        self.flows: dict[int, Flow | PairFlow] = {}
        self.words: dict[int, list[int]] = {}
        self._mesh = mesh
        self._backend, self._tensors = backend, backend.tensors
        self._new_flow, self._in_place = new_flow, in_place
        self._number = mesh.next_transfer()
        self._put: set[tuple[int, range]] = set()
        self._awaited: dict[tuple[int, bytes], tuple[_Arrival, int]] = {}

    def put(self, index: int, block: range, vector: Tensor) -> None:
        """Takes one vector of one of this member's blocks, unless it has been offered already."""
        if (index, block) in self._put:
            return
        self._put.add((index, block))
        if index not in self.flows:
            send = partial(_send, self._mesh, self._backend, self._number, index)
            flow = self.flows[index] = self._new_flow(vector.shape[0], send)
            dtype = self._tensors.dtype(vector)
            for transfer in flow.receives:
                arrival = _Arrival(self._tensors, flow, transfer, dtype, self._mesh.part_bytes)
                for part in range(arrival.parts):
                    self._awaited[transfer.sender, _label(index, transfer, part)] = arrival, part
        self.flows[index].put(block, vector)

    def say(self, words: Sequence[int]) -> None:
        """Sends this member's words to all others."""
        self.words[self._mesh.rank] = list(words)
        for rank in range(self._mesh.size):
            if rank != self._mesh.rank:
                self._mesh.send(rank, self._number, _WORDS, struct.pack(f"<{len(words)}q", *words))

    def collect(self) -> bool:
        """Takes in what has arrived for the vectors that this member has begun. Returns whether there was any."""
        inbox = self._mesh.received(self._number)
        wanted = [key for key in inbox if key in self._awaited or key[1] == _WORDS]
        for key in wanted:
            if key[1] == _WORDS:
                self.words[key[0]] = np.frombuffer(inbox.pop(key).read(), "<i8").tolist()
            else:
                arrival, part = self._awaited.pop(key)
                arrival.take(part, inbox.pop(key), self._in_place and not self._mesh.has_unsent)
        return bool(wanted)


class _Arrival:
    """A slice that is put together in a tensor. ZeroMQ's own buffers are not aligned as a framework needs them."""

    def __init__(
        self, tensors: Tensors, flow: Flow | PairFlow, transfer: Transfer, dtype: np.dtype[Any], part_bytes: int
    ) -> None:
        self._tensors, self._flow, self._transfer = tensors, flow, transfer
        self._length, self._dtype, self._part_bytes = len(flow.elements(transfer.units)), dtype, part_bytes
        self.parts = -(-self._length * dtype.itemsize // part_bytes)
        self._tensor: Tensor | None = None

    def take(self, part: int, payload: Payload, is_own_spare: bool) -> None:
        """With `is_own_spare`, this member's own vector may be overwritten."""
        is_whole = payload.size == self._length * self._dtype.itemsize
        if is_whole and payload.give_back and isinstance(self._flow, PairFlow):
            lent = self._tensors.view(np.frombuffer(payload.data, self._dtype))
            self._flow.add(lent, spare=self._flow.own if is_own_spare else None)
            payload.give_back()
            return
        if self._tensor is None:
            self._tensor, self._bytes = self._tensors.empty_on_host((self._length,), self._dtype)
        payload.read_into(self._bytes[part * self._part_bytes :][: self._part_bytes].data)
        self.parts -= 1
        if not self.parts:
            self._flow.receive(self._transfer, self._tensor)


def _label(index: int, transfer: Transfer, part: int) -> bytes:
    return _LABEL.pack(index, transfer.round, transfer.block.start, transfer.units.start, part)


def _send(mesh: Mesh, backend: Backend, number: int, index: int, transfer: Transfer, piece: Slice) -> None:
    vector, start, length = piece
    if backend.devices.cuda:  # Only the slice is copied to the host.
        vector, start = backend.tensors.cut(vector, start, length), 0
    data = backend.tensors.to_host(vector)[start : start + length].view(np.uint8).data
    for part, first in enumerate(range(0, len(data), mesh.part_bytes)):
        mesh.send(transfer.receiver, number, _label(index, transfer, part), data[first : first + mesh.part_bytes])
