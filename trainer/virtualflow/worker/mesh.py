"""Buffers between all members of a group, over ZeroMQ, which can be authenticated and encrypted."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq

from virtualflow.errors import EngineError
from virtualflow.worker.sockets import Sockets

HEADER = struct.Struct("<QQQ")  # membership number, transfers so far, the sender's rank; then a label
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
        self._arrived: dict[int, dict[tuple[int, bytes], memoryview]] = defaultdict(dict)
        self._outboxes = {
            rank: self._sockets.connect(zmq.PUSH, member.address, member.port)
            for rank, member in enumerate(members)
            if rank != self.rank
        }

    def abort(self, number: int) -> None:
        self._aborted = max(self._aborted, number)

    def swap(self, buffer_for: Callable[[int], memoryview]) -> dict[int, memoryview]:
        """Sends each other rank its buffer, and returns what each sent here."""
        transfer = self.next_transfer()
        for rank in self._outboxes:
            self.send(rank, transfer, b"", buffer_for(rank))
        while len(received := self.received(transfer)) < len(self._outboxes):
            self.wait()
        return {rank: received.pop((rank, b"")) for rank in self._outboxes}

    def next_transfer(self) -> int:
        """All members number their transfers alike. Each may have any number of messages, told apart by labels."""
        self._arrived.pop(self._transfers, None)
        self._transfers += 1
        return self._transfers

    def send(self, rank: int, transfer: int, label: bytes, buffer: bytes | memoryview) -> None:
        """Returns at once. The buffer must stay as it is."""
        header = HEADER.pack(self._number, transfer, self.rank) + label
        self._outboxes[rank].send_multipart([header, buffer], copy=False)

    def received(self, transfer: int) -> dict[tuple[int, bytes], memoryview]:
        """By sender and label: what has arrived so far, less what the caller has taken out."""
        while self._inbox.poll(0):
            header, payload = self._inbox.recv_multipart(copy=False)
            number, its_transfer, sender = HEADER.unpack_from(head := header.bytes)
            if number == self._number and its_transfer >= self._transfers:
                self._arrived[its_transfer][sender, head[HEADER.size :]] = payload.buffer
        return self._arrived[transfer]

    def wait(self) -> None:
        """For a message, but only briefly. ZeroMQ never says that a peer is dead: that takes the operator's word."""
        if self._aborted >= self._number:
            raise EngineError("the group was interrupted")
        self._inbox.poll(ABORT_POLL_MILLISECONDS)
