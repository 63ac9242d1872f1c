"""A worker's engines, and the choice between them for each group."""

import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from virtualflow.core.backend import Backend
from virtualflow.core.codec import Tree
from virtualflow.core.comm import nccl_engine
from virtualflow.core.comm.exchange import Exchange
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.mesh_exchange import MeshExchange
from virtualflow.core.comm.nccl_engine import CONNECT_SECONDS, NcclEngine
from virtualflow.core.comm.nccl_exchange import NcclExchange
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.mapping import mapping
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow_api.messages import NCCL_UNUSED, NOT_CONNECTED, Membership, Outcome, Port, Verdict, WorkerConfig

SLOW_CONNECT_SECONDS = 30

Barrier = Callable[[Tree], list[Tree]]
"""Publishes a value, waits for every member to publish one, and returns them in the order of the ranks."""


class Reports(Protocol):
    """The methods of the worker's `Reporter` by which the operator hears of the engines."""

    def update(self, **fields: Any) -> None: ...

    def warn(self, reason: str, message: str) -> None: ...

    def withdraw(self, reason: str) -> None: ...

    def start_timer(self, timer: Literal["waiting_seconds"]) -> None: ...


class Connection(NamedTuple):
    """This worker's end of a formed group."""

    engine: str
    """The engine's name, as the job's status shows it."""
    exchange: Callable[[mapping.Mapping, int, Callable[[], None]], Exchange]
    """Makes the exchange for a mapping, from the arguments that `Exchange` takes after the back end."""


class Connector:
    """Connects a worker to each of its groups in turn.

    Every worker has a mesh, which moves tensors through host memory. A group uses NCCL instead if all its members can.
    """

    def __init__(
        self,
        config: WorkerConfig,
        backend: Backend,
        open_sockets: Callable[[str], MeshSockets],
        reporter: Reports,
        exit: Callable[[Outcome], None],
    ) -> None:
        """`open_sockets` takes the address to listen on, and `exit` ends the process."""
        self._backend, self._reporter, self._exit = backend, reporter, exit
        self._nccl: NcclEngine | None = None
        """It stays None without a GPU, and in an encrypted job."""
        if config.engine == "zeromq":
            self._mesh_name, self._address_of = "zeromq", _as_given
            port: int = Port.ENGINE
        else:
            self._mesh_name, self._address_of = "tcp", _over_tcp
            port = Port.ENGINE if config.listen == "*" else _free_port()
            if backend.devices.cuda:
                self._nccl = NcclEngine(backend, self._on_connecting, self._on_hang)
        self._mesh = Mesh(config.id, port, open_sockets(self._address_of(config.listen)))
        if self._nccl and os.path.isabs(config.listen):
            nccl_engine.keep_on_loopback()
        reporter.update(offers_nccl=self._nccl is not None)

    def greeting(self) -> dict[str, Tree]:
        """Returns the fields of this worker's handshake that describe its engines."""
        return {"port": self._mesh.port, "nccl": self._nccl.credentials() if self._nccl else None}

    def connect(
        self, membership: Membership, rank: int, handshakes: Mapping[int, Handshake], meet: Barrier
    ) -> Connection:
        """Forms the engine for a group of several. All its members call this, and it may raise `EngineError`."""
        if self._nccl and self._can_use_nccl(membership, handshakes):
            invitation, *_ = meet(self._nccl.invite() if rank == 0 else True)
            self._nccl.form(membership.number, len(handshakes), rank, invitation)
            return Connection("nccl", partial(NcclExchange, self._nccl, self._backend))
        members = zip(membership.members, meet(self._mesh.prepare(len(handshakes))), strict=True)
        endpoints = [
            Endpoint(peer.id, self._address_of(peer.address), handshakes[peer.id].port, secret)
            for peer, secret in members
        ]
        self._mesh.form(membership.number, endpoints)
        return Connection(self._mesh_name, partial(MeshExchange, self._mesh, self._backend))

    def release(self) -> None:
        """Frees what the last group held."""
        if self._nccl:
            self._nccl.release()

    def abort(self, number: int) -> None:
        """Fails the present and future transfers of groups up to this number. Any thread may call it."""
        self._mesh.abort(number)
        if self._nccl:
            self._nccl.abort(number)

    def _can_use_nccl(self, membership: Membership, handshakes: Mapping[int, Handshake]) -> bool:
        credentials = {worker: handshake.nccl for worker, handshake in handshakes.items()}
        if reason := nccl_engine.obstacle(credentials) or membership.nccl_obstacle:
            self._reporter.warn(NCCL_UNUSED, f"Gradients pass through host memory and not over NCCL, because {reason}.")
        else:
            self._reporter.withdraw(NCCL_UNUSED)
        return not reason

    def _on_connecting(self, seconds: float) -> None:
        # NCCL may take longer than the operator lets a group wait, so it has a limit of its own.
        self._reporter.start_timer("waiting_seconds")
        if seconds > SLOW_CONNECT_SECONDS:
            self._reporter.warn(
                NOT_CONNECTED,
                f"NCCL has been connecting for over {SLOW_CONNECT_SECONDS} s, and is given {CONNECT_SECONDS}. Check "
                "that workers reach each other on all ports. With NCCL_DEBUG=INFO their logs show what it tries.",
            )

    def _on_hang(self) -> None:
        self._exit(Outcome(verdict=Verdict.LEFT, message="An aborted exchange did not return."))


def _as_given(address: str) -> str:
    return address


def _over_tcp(address: str) -> str:
    """Returns the loopback address in place of a local worker's folder of Unix sockets."""
    return "127.0.0.1" if os.path.isabs(address) else address


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
