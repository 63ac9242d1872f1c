"""The mesh of a local job, whose large messages pass through shared memory.

The sender copies such a message into its `Ring`, and sends only its place. The receiver reads it there, and then gives
the piece back. A ring with a piece that was never given back is not used for another group, so a member that wakes from
a freeze still reads what it was sent.
"""

import json
import zlib
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

from virtualflow.core.comm import shared_memory
from virtualflow.core.comm.mesh import Endpoint, Mesh, Payload
from virtualflow.core.comm.shared_memory import Ring
from virtualflow.core.comm.sockets import MeshSockets

LEAST_BYTES = 64 << 10
"""A shorter message costs less on the socket than the two notes about it would."""

_OFFERED, _ATTACHED, _LENT, _RETURNED = b"offered", b"attached", b"lent", b"returned"


class LocalMesh(Mesh):
    """A mesh on Unix sockets. It uses them alone for a member that cannot attach its ring."""

    part_bytes = shared_memory.RING_BYTES // 3
    sends_in_background = False

    def __init__(self, worker: int, port: int, sockets: MeshSockets) -> None:
        super().__init__(worker, port, sockets)
        self._ring = Ring()
        self.release()

    def prepare(self, size: int) -> bytes:
        self.release()
        return super().prepare(size)

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        super().form(number, members)
        # Notes about rings have a transfer that never ends. Its number is new even if the group's is not.
        self._notes = 1 << 63 | zlib.crc32(b"".join(member.secret for member in members))
        for rank in self._outboxes:
            super().send(rank, self._notes, _OFFERED, self._ring.address)

    def release(self) -> None:
        if self._ring.lent:
            self._read_inbox()  # The last pieces have usually been given back by now.
        if self._ring.lent:
            self._ring.close()
            self._ring = Ring()
        self._rings: dict[int, memoryview] = {}
        self._borrowers: set[int] = set()
        """The ranks that have attached this member's ring."""
        self._unsent: deque[tuple[int, int, bytes, bytes | memoryview]] = deque()
        self._returned: dict[int, list[int]] = defaultdict(list)
        """The pieces that have been read, by their owner, who has yet to be told."""

    def touch_buffers(self) -> None:
        self._ring.touch()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, rank: int, transfer: int, label: bytes, buffer: bytes | memoryview) -> None:
        if LEAST_BYTES <= len(buffer) <= self._ring.size and rank in self._borrowers:
            self._unsent.append((rank, transfer, label, buffer))
        else:
            super().send(rank, transfer, label, buffer)

    def received(self, transfer: int) -> dict[tuple[int, bytes], Payload]:
        """Also sends what the ring has room for. One note tells a member of all its pieces, since each takes time."""
        arrived = super().received(transfer)
        for rank, starts in self._returned.items():
            super().send(rank, self._notes, _RETURNED, json.dumps(starts).encode())
        self._returned.clear()
        lent = defaultdict(list)
        while self._unsent and (start := self._ring.lend(self._unsent[0][-1])) is not None:
            rank, its_transfer, label, buffer = self._unsent.popleft()
            lent[rank].append((its_transfer, label.hex(), start, start + len(buffer)))
        for rank, pieces in lent.items():
            super().send(rank, self._notes, _LENT, json.dumps(pieces).encode())
        return arrived

    def _accept(self, transfer: int, sender: int, label: bytes, payload: Payload) -> None:
        if transfer != self._notes:
            super()._accept(transfer, sender, label, payload)
        elif label == _LENT:
            for its_transfer, its_label, start, end in json.loads(bytes(payload.data)):
                give_back = partial(_add, self._returned, sender, start)
                piece = Payload(self._rings[sender][start:end], give_back=give_back)
                super()._accept(its_transfer, sender, bytes.fromhex(its_label), piece)
        elif label == _RETURNED:
            for start in json.loads(bytes(payload.data)):
                del self._ring.lent[start]
        elif label == _ATTACHED:
            self._borrowers.add(sender)
        elif (ring := shared_memory.attach(bytes(payload.data))) is not None:
            self._rings[sender] = ring
            super().send(sender, self._notes, _ATTACHED, b"")


def _add(returned: dict[int, list[int]], rank: int, start: int) -> None:
    returned[rank].append(start)
