"""Buffers between all members of a group, over ZeroMQ, which can be authenticated and encrypted."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq

from virtualflow.errors import EngineError
from virtualflow.worker.sockets import Sockets

HEADER = struct.Struct("<QQQ")  # membership number, transfers so far, the sender's rank
ABORT_POLL_MILLISECONDS = 10


@dataclass(frozen=True)
class Endpoint:
    worker: int
    address: str
    port: int


class Mesh:
    def __init__(self, worker: int, port: int, sockets: Sockets) -> None:
        self.port = port
        self._worker = worker
        self._sockets = sockets
        self._inbox = sockets.bind(zmq.PULL, port)
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._aborted = -1

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        """No member may send until all have returned from this."""
        for outbox in self._outboxes.values():
            outbox.close()
        self._number, self._transfers, self.size = number, 0, len(members)
        self.rank = [member.worker for member in members].index(self._worker)
        self._early: dict[tuple[int, int], zmq.Frame] = {}
        self._outboxes = {
            rank: self._sockets.connect(zmq.PUSH, member.address, member.port)
            for rank, member in enumerate(members)
            if rank != self.rank
        }

    def abort(self, number: int) -> None:
        self._aborted = max(self._aborted, number)

    def swap(self, buffer_for: Callable[[int], memoryview]) -> dict[int, memoryview]:
        """Sends each other rank its buffer, and returns what each sent here."""
        self._transfers += 1
        header = HEADER.pack(self._number, self._transfers, self.rank)
        for rank, outbox in self._outboxes.items():
            outbox.send_multipart([header, buffer_for(rank)], copy=False)
        return {rank: self._receive(rank) for rank in self._outboxes}

    def _receive(self, rank: int) -> memoryview:
        awaited = self._transfers, rank
        # ZeroMQ never says that a peer is dead. Only the operator's word ends this wait.
        while awaited not in self._early:
            if self._aborted >= self._number:
                raise EngineError("the group was interrupted")
            if self._inbox.poll(ABORT_POLL_MILLISECONDS):
                header, payload = self._inbox.recv_multipart(copy=False)
                number, transfer, sender = HEADER.unpack(header.bytes)
                if number == self._number:
                    self._early[transfer, sender] = payload
        return self._early.pop(awaited).buffer
