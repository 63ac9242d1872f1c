"""Sending buffers between all members of a group, over ZeroMQ. Those that go over TCP are encrypted."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import zmq

from virtualflow.core.comm import encryption
from virtualflow.core.comm.encryption import NONCE_BYTES, TAG_BYTES, Cipher
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.errors import EngineError

HEADER = struct.Struct(f"<QQQ{NONCE_BYTES}s28p")
"""A message is one frame. It starts with the membership's number, the transfer's, the sender's rank, a nonce and a
label of up to 27 bytes."""
ABORT_POLL_MILLISECONDS = 10


@dataclass(frozen=True)
class Endpoint:
    """Where a member of a group can be reached."""

    worker: int
    address: str
    port: int
    secret: bytes
    """What that member's `Mesh.prepare` returned."""


@dataclass(slots=True)
class Payload:
    """A buffer as it arrived. It is decrypted straight to where it is needed, which saves a copy."""

    data: memoryview
    cipher: Cipher | None = None
    nonce: bytes = b""
    header: bytes = b""
    give_back: Callable[[], None] | None = None
    """If the data lies in the sender's memory, this is called once it has been read. It may change from then on."""

    @property
    def size(self) -> int:
        return len(self.data) - (TAG_BYTES if self.cipher else 0)

    def read_into(self, target: memoryview) -> None:
        if len(target) != self.size:
            raise EngineError("another member sent a vector of another length")
        if self.cipher:
            self.cipher.decrypt(self.nonce, self.header, self.data, target)
        else:
            np.asarray(target)[:] = self.data  # Unlike a memoryview, NumPy lets other threads run meanwhile.
        if self.give_back:
            self.give_back()

    def read(self) -> memoryview:
        if not (self.cipher or self.give_back):
            return self.data
        self.read_into(target := np.empty(max(0, self.size), np.uint8).data)
        return target


class Mesh:
    """A worker's connections to all other members of its group. It lasts through groups, and is formed for each.

    Only one thread may use it at a time, except for `abort`.
    """

    part_bytes = 4 << 20
    """A long buffer is best sent in parts of this size, so that a long transfer can be told from a stuck one."""
    sends_in_background = True
    """Whether messages move while the sender does other work."""

    def __init__(self, worker: int, port: int, sockets: MeshSockets) -> None:
        self.port = port
        self._worker = worker
        self._sockets = sockets
        self._inbox = sockets.bind(port)
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._nonces = itertools.count()
        self._aborted = -1

    def prepare(self, size: int) -> bytes:
        """Returns a secret for the next `form`, which must reach the other members over a secure channel."""
        secret = encryption.new_secret()
        self._sockets.admit(encryption.ticket(secret, rank) for rank in range(size))
        return secret

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        """Connects to the members of a new group, which are given in the order of their ranks."""
        for outbox in self._outboxes.values():
            outbox.close()
        self._number, self._transfers, self.size = number, 0, len(members)
        self.rank = me = [member.worker for member in members].index(self._worker)
        self._arrived: dict[int, dict[tuple[int, bytes], Payload]] = defaultdict(dict)
        self._outboxes = {
            rank: self._sockets.connect(member.address, member.port, encryption.ticket(member.secret, me))
            for rank, member in enumerate(members)
            if rank != me
        }
        secrets, others = [member.secret for member in members], self._outboxes if self._sockets.uses_tcp else ()
        self._ciphers_to = {rank: Cipher(secrets, me, rank) for rank in others}
        self._ciphers_from = {rank: Cipher(secrets, rank, me) for rank in others}

    def release(self) -> None:
        """Frees what the last group held."""

    @property
    def has_unsent(self) -> bool:
        """Whether some messages wait for a later call of `received`. A transfer must not end before they have left."""
        return False

    def touch_buffers(self) -> None:
        """Faults in the memory that the mesh keeps for large messages, if any. Any thread may call this."""

    def abort(self, number: int) -> None:
        """Fails the present and future waits of groups up to this number."""
        self._aborted = max(self._aborted, number)

    def swap(self, buffer_for: Callable[[int], memoryview]) -> Iterator[tuple[int, Payload]]:
        """Sends each other rank its buffer, and yields what each sent here. Read each before taking the next."""
        transfer, missing = self.next_transfer(), set(self._outboxes)
        for rank in self._outboxes:
            self.send(rank, transfer, b"", buffer_for(rank))
        while True:
            received = self.received(transfer)
            for rank in (fresh := [rank for rank, label in received if not label and rank in missing]):
                missing.remove(rank)
                yield rank, received.pop((rank, b""))
            if not fresh:
                if not missing and not self.has_unsent:
                    return
                self.wait()

    def next_transfer(self) -> int:
        """Returns the next transfer's number, which all members agree on. Its messages are told apart by labels."""
        self._arrived.pop(self._transfers, None)
        self._transfers += 1
        return self._transfers

    def send(self, rank: int, transfer: int, label: bytes, buffer: bytes | memoryview) -> None:
        """Queues a message and returns at once. The buffer must hold bytes, and must not change while `has_unsent`."""
        nonce = next(self._nonces).to_bytes(NONCE_BYTES)
        header = HEADER.pack(self._number, transfer, self.rank, nonce, label)
        if cipher := self._ciphers_to.get(rank):
            message = np.empty(HEADER.size + len(buffer) + TAG_BYTES, np.uint8).data
            message[: HEADER.size] = header
            cipher.encrypt(nonce, header, buffer, message[HEADER.size :])
        else:
            message = memoryview(header + buffer)
        self._outboxes[rank].send(message, copy=False)

    def received(self, transfer: int) -> dict[tuple[int, bytes], Payload]:
        """Returns a transfer's messages so far by sender and label, less those that the caller has taken out.

        A message that comes again has the header of the first, so it is either out of date or takes its own place.
        Call it once more after reading a transfer's last message, so that the sender learns of that.
        """
        self._read_inbox()
        return self._arrived[transfer]

    def wait(self) -> None:
        """Waits briefly for a message. ZeroMQ never says that a peer is dead, so only `abort` makes this fail."""
        if self._aborted >= self._number:
            raise EngineError("the group was interrupted")
        self._inbox.poll(ABORT_POLL_MILLISECONDS)

    def _read_inbox(self) -> None:
        while True:
            try:
                message = self._inbox.recv(zmq.DONTWAIT, copy=False).buffer
            except zmq.Again:
                return
            if len(message) < HEADER.size:
                continue
            number, transfer, sender, nonce, label = HEADER.unpack(header := bytes(message[: HEADER.size]))
            if number == self._number and sender in self._outboxes:
                payload = Payload(message[HEADER.size :], self._ciphers_from.get(sender), nonce, header)
                self._accept(transfer, sender, label, payload)

    def _accept(self, transfer: int, sender: int, label: bytes, payload: Payload) -> None:
        if transfer >= self._transfers:
            self._arrived[transfer][sender, label] = payload
