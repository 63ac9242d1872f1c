"""A worker's engines, and which of them a group uses. This is the `Connector` for TensorFlow."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from virtualflow.backends.tensorflow.step.executor import Executor
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.backend import Barrier
from virtualflow.core.codec import Tree
from virtualflow.core.comm import nccl
from virtualflow.core.comm.engine import Engine
from virtualflow.core.comm.exchange import Exchange
from virtualflow.core.comm.heap import keep_freed_buffers
from virtualflow.core.comm.mesh import Endpoint
from virtualflow.core.comm.mesh_exchange import MeshExchange
from virtualflow.core.comm.nccl import CONNECT_SECONDS, NcclEngine
from virtualflow.core.comm.nccl_exchange import NcclExchange
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.comm.zeromq import ZeroMQEngine
from virtualflow.core.mapping import mapping
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.messages import NCCL_UNUSED, NOT_CONNECTED, Membership, Outcome, Port, Verdict

SLOW_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class EngineConnection:
    engine: Engine
    exchange: type[Exchange]
    rank: int
    exact: bool

    @property
    def name(self) -> str:
        return self.engine.name

    def reducer(self, mapping: mapping.Mapping, on_transfer: Callable[[], None]) -> Exchange:
        return self.exchange(self.engine, mapping, self.rank, on_transfer, self.exact)

    def zero(self) -> Sums:
        return [tf.zeros([1])]


class Engines:
    """Every worker has an engine through host memory. A group uses NCCL instead if all its members can."""

    def __init__(self, worker: ElasticWorker, executor: Executor) -> None:
        config = worker.config
        self._worker = worker
        self._exact = executor.exact
        keep_freed_buffers()
        self._nccl: NcclEngine | None = None
        """None without a GPU, and in an encrypted job."""
        if config.engine == "zeromq":
            self._host = ZeroMQEngine(config.id, Port.ENGINE, MeshSockets(config.listen))
        else:
            self._nccl = NcclEngine(self._on_connecting, self._on_hang) if executor.has_gpus else None
            port = Port.ENGINE if config.listen == "*" else _free_port()
            self._host = ZeroMQEngine(config.id, port, MeshSockets(_host_of(config.listen)), "tcp")
        if self._nccl and config.listen.startswith("/"):
            nccl.keep_on_loopback()
        worker.reporter.update(offers_nccl=self._nccl is not None)

    def greeting(self) -> dict[str, Tree]:
        return {"port": self._host.port, "nccl": self._nccl.credentials() if self._nccl else None}

    def connect(
        self, membership: Membership, rank: int, handshakes: Mapping[int, Handshake], meet: Barrier
    ) -> EngineConnection:
        if self._nccl and self._can_use_nccl(membership, handshakes):
            invitation, *_ = meet(self._nccl.invite() if rank == 0 else True)
            self._nccl.form(membership.number, len(handshakes), rank, invitation)
            return EngineConnection(self._nccl, NcclExchange, rank, self._exact)
        host_of = _host_of if self._worker.config.engine == "tensorflow" else str
        members = zip(membership.members, meet(self._host.mesh.prepare(len(handshakes))), strict=True)
        endpoints = [
            Endpoint(peer.id, host_of(peer.address), handshakes[peer.id].port, secret) for peer, secret in members
        ]
        self._host.form(membership.number, endpoints)
        return EngineConnection(self._host, MeshExchange, rank, self._exact)

    def release(self) -> None:
        if self._nccl:
            self._nccl.release()

    def abort(self, number: int) -> None:
        self._host.abort(number)
        if self._nccl:
            self._nccl.abort(number)

    def _can_use_nccl(self, membership: Membership, handshakes: Mapping[int, Handshake]) -> bool:
        reporter = self._worker.reporter
        if (
            reason := nccl.obstacle({worker: handshake.nccl for worker, handshake in handshakes.items()})
            or membership.nccl_obstacle
        ):
            reporter.warn(NCCL_UNUSED, f"Gradients pass through host memory and not over NCCL, because {reason}.")
        else:
            reporter.withdraw(NCCL_UNUSED)
        return not reason

    def _on_connecting(self, seconds: float) -> None:
        # NCCL may take longer than the operator lets a group wait, so it has a limit of its own.
        self._worker.reporter.start_timer("waiting_seconds")
        if seconds > SLOW_CONNECT_SECONDS:
            self._worker.reporter.warn(
                NOT_CONNECTED,
                f"NCCL has been connecting for over {SLOW_CONNECT_SECONDS} s, and is given {CONNECT_SECONDS}. Check "
                "that workers reach each other on all ports. With NCCL_DEBUG=INFO their logs show what it tries.",
            )

    def _on_hang(self) -> None:
        self._worker.host.process.exit(Outcome(verdict=Verdict.LEFT, message="An aborted exchange did not return."))


def _host_of(address: str) -> str:
    """A local worker's address is a folder."""
    return "127.0.0.1" if address.startswith("/") else address


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
