"""A worker's engines, and the choice between them for each group."""

import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from virtualflow.core.backend import Backend
from virtualflow.core.codec import Tree
from virtualflow.core.comm import nccl_choice, nccl_engine
from virtualflow.core.comm.exchange import Exchange
from virtualflow.core.comm.local_mesh import LocalMesh
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.mesh_exchange import MeshExchange
from virtualflow.core.comm.nccl_engine import CONNECT_SECONDS, NcclEngine
from virtualflow.core.comm.nccl_exchange import NcclExchange
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.mapping import mapping
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow_api.messages import (
    NCCL_UNUSED,
    NOT_CONNECTED,
    NVLINK_UNUSED,
    Membership,
    Outcome,
    Port,
    Verdict,
    WorkerConfig,
)

SLOW_CONNECT_SECONDS = 30
_NOT_ASKED_FOR = (
    "a local job opens no ports unless it is run with `--engine nccl`. That is faster, but lets other users of this "
    "machine reach NCCL on loopback"
)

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
        """It stays None without a GPU, and in an encrypted job on a cluster."""
        self._is_local = os.path.isabs(config.listen)
        self._may_use_nccl = config.engine != "zeromq"
        self._gave_up: str | None = None
        """Why NCCL is not tried again while this worker is in the group."""
        if config.engine == "zeromq":
            self._mesh_name, self._address_of = "zeromq", _as_given
            port: int = Port.ENGINE
        else:
            self._mesh_name, self._address_of = "tcp", _over_tcp
            port = Port.ENGINE if config.listen == "*" else _free_port()
        # A local job that may not use NCCL still compares its GPUs, to say what it is missing.
        if backend.devices.cuda and (self._may_use_nccl or self._is_local):
            self._nccl = NcclEngine(backend, self._on_connecting, self._on_hang)
        sockets = open_sockets(self._address_of(config.listen))
        self._mesh = (Mesh if sockets.uses_tcp else LocalMesh)(config.id, port, sockets)
        if self._nccl and self._may_use_nccl and self._is_local:
            nccl_engine.keep_on_loopback()
        reporter.update(offers_nccl=self._nccl is not None and self._may_use_nccl)

    def greeting(self) -> dict[str, Tree]:
        """Returns the fields of this worker's handshake that describe its engines."""
        if not self._nccl:
            return {"port": self._mesh.port}
        credentials = self._nccl.credentials() | ({"obstacle": self._gave_up} if self._gave_up else {})
        return {"port": self._mesh.port, "nccl": credentials, "nccl_failures": self._nccl.failures}

    def connect(
        self, membership: Membership, rank: int, handshakes: Mapping[int, Handshake], meet: Barrier
    ) -> Connection:
        """Forms the engine for a group of several. All its members call this, and it may raise `EngineError`."""
        if self._nccl and self._can_use_nccl(self._nccl, membership, handshakes):
            # It counts as a failure until a result has come, so a hang counts too, and on every member.
            self._nccl.failures = [*self._nccl.failures, list(handshakes)][-nccl_choice.MAX_FAILURES :]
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
        self._mesh.release()
        if self._nccl:
            self._nccl.release()

    def touch_buffers(self) -> None:
        """Spares the next group's first step the page faults of the engine's own buffers. Any thread may call it."""
        self._mesh.touch_buffers()

    def abort(self, number: int) -> None:
        """Fails the present and future transfers of groups up to this number. Any thread may call it."""
        self._mesh.abort(number)
        if self._nccl:
            self._nccl.abort(number)

    def go_alone(self) -> None:
        """Takes back what was said of the last group's engine."""
        self._reporter.withdraw(NCCL_UNUSED)
        self._reporter.withdraw(NVLINK_UNUSED)

    def _can_use_nccl(self, engine: NcclEngine, membership: Membership, handshakes: Mapping[int, Handshake]) -> bool:
        credentials = {worker: handshake.nccl for worker, handshake in handshakes.items()}
        reason = nccl_choice.obstacle(credentials) or membership.nccl_obstacle or self._failure(engine, handshakes)
        if reason := reason or (None if self._may_use_nccl else _NOT_ASKED_FOR):
            self._reporter.warn(NCCL_UNUSED, f"Gradients pass through host memory and not over NCCL, because {reason}.")
        else:
            self._reporter.withdraw(NCCL_UNUSED)
        if not (reason or self._is_local) and (pair := nccl_choice.nvlink_neighbours(credentials)):
            assert self._backend.devices.cuda
            self._reporter.warn(
                NVLINK_UNUSED,
                f"The GPUs of workers {pair[0]} and {pair[1]} are in one machine, but NCCL cannot use its NVLink "
                f"between pods, so gradients cross the pods' network. {self._backend.devices.cuda.nvlink_advice}",
            )
        else:
            self._reporter.withdraw(NVLINK_UNUSED)
        return not reason

    def _failure(self, engine: NcclEngine, handshakes: Mapping[int, Handshake]) -> str | None:
        """Returns a reason if NCCL keeps failing among these workers."""
        if not any(nccl_choice.keeps_failing(each.nccl_failures or [], handshakes) for each in handshakes.values()):
            return None
        errors = [each.nccl["error"] for each in handshakes.values() if each.nccl and "error" in each.nccl]
        what = f"{nccl_choice.MAX_FAILURES} groups in a row ({errors[0] if errors else 'no result arrived'})"
        # Each further try could cost minutes. A worker for which NCCL has worked tries again once a member has gone.
        if not engine.has_worked:
            self._gave_up = f"has seen it fail in {what}"
        return f"it has failed in {what}"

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
