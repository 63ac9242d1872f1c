"""ZeroMQ sockets that only a job's own workers can use. A Unix socket is guarded by its folder's mode."""

import hashlib
import socket
from collections.abc import Iterable

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from virtualflow_api.messages import MAX_VIRTUAL_NODES

FILES_PER_PEER = 9
"""Peer RPC and the mesh each take three files: a socket's own, its connection, and the peer's connection in return.
A local peer's shared memory takes one. The rest is for sockets that are being replaced in the background."""
OTHER_FILES = 128
"""This many files are left for the framework, the script's data and checkpoints."""
MAX_SOCKETS = FILES_PER_PEER * MAX_VIRTUAL_NODES
"""ZeroMQ allows 1,023 by default. With this many, a worker runs out of open files first, which it can explain."""
COPIED_BYTES = 1 << 18
"""ZeroMQ copies the mesh's messages below this size. Lending one costs more, since another thread must free it."""


def files_needed(peers: int) -> int:
    """Returns the lowest limit on open files with which a worker can be in a group with so many others."""
    return OTHER_FILES + FILES_PER_PEER * peers


class _Sockets:
    def __init__(self, listen: str) -> None:
        self.uses_tcp = not listen.startswith("/")
        self._listen = listen
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        if self.uses_tcp:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()

    def _bind(self, kind: int, port: int, security: dict[int, int | bytes]) -> zmq.Socket[bytes]:
        server = self._open(kind, self._listen, security)
        # All peers connect at the same moment. Those beyond the backlog, 100 by default, would have to try again later.
        server.backlog = MAX_VIRTUAL_NODES
        server.bind(_url(self._listen, port))
        return server

    def _open(self, kind: int, address: str, security: dict[int, int | bytes]) -> zmq.Socket[bytes]:
        opened = self._context.socket(kind)
        # No high-water mark: a send must never block or be dropped, and what is queued is not copied.
        opened.linger, opened.sndhwm, opened.rcvhwm = 0, 0, 0
        if self.uses_tcp:
            opened.ipv6 = ":" in address or (address == "*" and socket.has_dualstack_ipv6())
            for option, value in security.items():
                opened.set(option, value)
        return opened


class RpcSockets(_Sockets):
    """The sockets of peer RPC. Over TCP they use CURVE, which encrypts and proves that both ends have the job's key."""

    def __init__(self, listen: str, key: str) -> None:
        super().__init__(listen)
        secret = z85.encode(hashlib.sha256(key.encode()).digest())
        self._public = zmq.curve_public(secret)
        self._keys: dict[int, int | bytes] = {zmq.CURVE_SECRETKEY: secret, zmq.CURVE_PUBLICKEY: self._public}
        if self.uses_tcp:
            self._authenticator.configure_curve_callback(credentials_provider=self)

    def callback(self, domain: str, key: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether to admit a client."""
        return key == self._public

    def bind(self, kind: int, port: int) -> zmq.Socket[bytes]:
        return self._bind(kind, port, self._keys | {zmq.CURVE_SERVER: True})

    def connect(self, kind: int, address: str, port: int, queued: int = 0) -> zmq.Socket[bytes]:
        """Returns a client socket. With `queued`, it stops reading when so many messages wait."""
        client = self._open(kind, address, self._keys | {zmq.CURVE_SERVERKEY: self._public})
        client.rcvhwm = queued
        client.connect(_url(address, port))
        return client


class MeshSockets(_Sockets):
    """The sockets of the mesh. CURVE is too slow for gradients, so the mesh encrypts them itself.

    Over TCP a connection is admitted by a ticket that works once, so that a stranger cannot even fill the inbox.
    """

    def __init__(self, listen: str) -> None:
        super().__init__(listen)
        self._tickets = _Tickets()
        if self.uses_tcp:
            self._authenticator.passwords["*"] = self._tickets

    def admit(self, tickets: Iterable[str]) -> None:
        """Accepts these tickets from now on, and no earlier ones."""
        self._tickets.clear()
        self._tickets.update((ticket, ticket) for ticket in tickets)

    def bind(self, port: int) -> zmq.Socket[bytes]:
        return self._bind(zmq.PULL, port, {zmq.PLAIN_SERVER: True})

    def connect(self, address: str, port: int, ticket: str) -> zmq.Socket[bytes]:
        client = self._open(zmq.PUSH, address, dict.fromkeys((zmq.PLAIN_USERNAME, zmq.PLAIN_PASSWORD), ticket.encode()))
        client.copy_threshold = COPIED_BYTES
        client.connect(_url(address, port))
        return client


class _Tickets(dict[str, str]):
    """Passwords by user name, each of which the authenticator finds only once."""

    def __getitem__(self, user: str) -> str:
        return self.pop(user, "")


def _url(address: str, port: int) -> str:
    if address.startswith("/"):
        return f"ipc://{address}/{port}"
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
