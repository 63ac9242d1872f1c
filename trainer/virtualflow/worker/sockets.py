"""ZeroMQ sockets that only a job's own workers can use."""

import hashlib
import socket

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

_USER = "worker"


class Sockets:
    """Over TCP, both ends prove that they have the job's CURVE key. A Unix socket is guarded by its folder's mode."""

    def __init__(self, listen: str, key: str, encrypted: bool = True) -> None:
        """If not `encrypted`, a client shows a password instead, which anyone who can read the traffic learns."""
        self._listen = listen
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16384)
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
