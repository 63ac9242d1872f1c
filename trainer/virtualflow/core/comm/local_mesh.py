"""The mesh of a local job, whose large messages pass through shared memory.

The sender copies such a message into its `Ring`, and sends only its place. The receiver reads it there, and then gives
the piece back. A ring with a piece that was never given back is not used for another group, so a member that wakes from
a freeze still reads what it was sent.
"""

import struct
import zlib
from collections import deque
from collections.abc import Sequence
from functools import partial

from virtualflow.core.comm import shared_memory
from virtualflow.core.comm.mesh import Endpoint, Mesh, Payload
from virtualflow.core.comm.shared_memory import Ring
from virtualflow.core.comm.sockets import MeshSockets

LEAST_BYTES = 64 << 10
"""A shorter message costs less on the socket than the two notes about it would."""

_OFFER, _ATTACHED, _LOAN, _RETURN = b"offer", b"attached", b"loan", b"return"
_PIECE = struct.Struct("<QQQ")  # It holds the transfer's number, the start and the length. The label follows it.


class LocalMesh(Mesh):
    """A mesh on Unix sockets. It uses them alone for a member that cannot attach its ring."""

    part_bytes = shared_memory.RING_BYTES // 3

    def __init__(self, worker: int, port: int, sockets: MeshSockets) -> None:
        super().__init__(worker, port, sockets)
        self._ring = Ring()
        self._rings: dict[int, memoryview] = {}
        self._borrowers: set[int] = set()
        self._unsent: deque[tuple[int, int, bytes, memoryview]] = deque()

    def prepare(self, size: int) -> bytes:
        self.release()
        return super().prepare(size)

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        super().form(number, members)
        # Notes about rings have a transfer that never ends. Its number is new even if the group's is not.
        self._notes = 1 << 63 | zlib.crc32(b"".join(member.secret for member in members))
        for rank in self._outboxes:
            super().send(rank, self._notes, _OFFER, self._ring.address)

    def release(self) -> None:
        self._unsent.clear()
        if self._ring.lent:
            self._read_inbox()  # The last pieces have usually been given back by now.
        self._rings, self._borrowers = {}, set()
        if self._ring.lent:
            self._ring.close()
            self._ring = Ring()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, rank: int, transfer: int, label: bytes, buffer: bytes | memoryview) -> None:
        if LEAST_BYTES <= len(buffer) <= self._ring.size and rank in self._borrowers:
            self._unsent.append((rank, transfer, label, memoryview(buffer)))
            self._read_inbox()
        else:
            super().send(rank, transfer, label, buffer)

    def _read_inbox(self) -> None:
        super()._read_inbox()
        while self._unsent:
            rank, transfer, label, buffer = self._unsent[0]
            if (start := self._ring.lend(buffer)) is None:
                return
            self._unsent.popleft()
            super().send(rank, self._notes, _LOAN, _PIECE.pack(transfer, start, len(buffer)) + label)

    def _accept(self, transfer: int, sender: int, label: bytes, payload: Payload) -> None:
        if transfer != self._notes:
            super()._accept(transfer, sender, label, payload)
        elif label == _LOAN:
            note = bytes(payload.data)
            transfer, start, length = _PIECE.unpack_from(note)
            give_back = partial(super().send, sender, self._notes, _RETURN, note)
            piece = Payload(self._rings[sender][start : start + length], give_back=give_back)
            super()._accept(transfer, sender, note[_PIECE.size :], piece)
        elif label == _RETURN:
            del self._ring.lent[_PIECE.unpack_from(payload.data)[1]]
        elif label == _ATTACHED:
            self._borrowers.add(sender)
        elif (ring := shared_memory.attach(bytes(payload.data))) is not None:
            self._rings[sender] = ring
            super().send(sender, self._notes, _ATTACHED, b"")
