"""ZeroMQ sockets that only a job's own workers can use."""

import hashlib
import socket

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from virtualflow_api.messages import MAX_VIRTUAL_NODES

_USER = "worker"

FILES_PER_PEER = 8
"""The board and the mesh each take three: a socket's own, its connection, and the peer's connection in return. The rest
is for sockets that are being replaced, which ZeroMQ closes in the background."""
OTHER_FILES = 128
"""For the framework, the script's data and checkpoints."""
MAX_SOCKETS = FILES_PER_PEER * MAX_VIRTUAL_NODES
"""ZeroMQ allows 1,023 by default. With this many, a worker runs out of open files first, which it can explain."""


def files_needed(peers: int) -> int:
    """The lowest limit on open files with which a worker can be in a group with so many others."""
    return OTHER_FILES + FILES_PER_PEER * peers


class Sockets:
    """Over TCP, both ends prove that they have the job's CURVE key. A Unix socket is guarded by its folder's mode."""

    def __init__(self, listen: str, key: str, encrypted: bool = True) -> None:
        """If not `encrypted`, a client shows a password instead, which anyone who can read the traffic learns."""
        self._listen = listen
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._secret = z85.encode(hashlib.sha256(key.encode()).digest())
        self._public = zmq.curve_public(self._secret)
        self._password = None if encrypted else hashlib.sha256(b"password" + self._secret).hexdigest()
        self._key = key
        if not listen.startswith("/"):
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            if self._password:
                self._authenticator.configure_plain(passwords={_USER: self._password})
            else:
                self._authenticator.configure_curve_callback(credentials_provider=self)

    def unencrypted(self, listen: str) -> "Sockets":
        return Sockets(listen, self._key, encrypted=False)

    def callback(self, domain: str, key: bytes) -> bool:
        """Asked by the authenticator whether to admit a client."""
        return key == self._public

    def bind(self, kind: int, port: int) -> zmq.Socket[bytes]:
        server = self._open(kind, self._listen)
        # All peers connect at the same moment. Those beyond the backlog, 100 by default, would have to try again later.
        server.backlog = MAX_VIRTUAL_NODES
        if not self._listen.startswith("/"):
            server.set(zmq.PLAIN_SERVER if self._password else zmq.CURVE_SERVER, True)
        server.bind(_url(self._listen, port))
        return server

    def connect(self, kind: int, address: str, port: int, queued: int = 0) -> zmq.Socket[bytes]:
        """With `queued`, it stops reading when so many messages wait. The sender then keeps the rest."""
        client = self._open(kind, address)
        client.rcvhwm = queued
        if self._password:
            client.plain_username, client.plain_password = _USER.encode(), self._password.encode()
        elif not address.startswith("/"):
            client.curve_serverkey = self._public
        client.connect(_url(address, port))
        return client

    def _open(self, kind: int, address: str) -> zmq.Socket[bytes]:
        opened = self._context.socket(kind)
        # No high-water mark: a send must never block or be dropped, and what is queued is not copied.
        opened.linger, opened.sndhwm, opened.rcvhwm = 0, 0, 0
        if not address.startswith("/"):
            opened.ipv6 = ":" in address or (address == "*" and socket.has_dualstack_ipv6())
            if not self._password:
                opened.curve_secretkey, opened.curve_publickey = self._secret, self._public
        return opened


def _url(address: str, port: int) -> str:
    if address.startswith("/"):
        return f"ipc://{address}/{port}"
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
