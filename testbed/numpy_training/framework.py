"""The least that a framework must bring: virtual nodes that run in turn, and an exchange of float32 vectors."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from virtualflow.core.backend import Barrier, Framework, Offer
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.mapping import mapping, tree
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow.core.task import Overlap, Summands
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.messages import Membership, Port

T = TypeVar("T")


def start(worker: ElasticWorker, follows: bool = True) -> None:
    """What `vf.init()` is to Keras. If it `follows`, it does so however small the state."""
    connector = MeshConnector(Mesh(worker.config.id, Port.ENGINE, worker.host.mesh_sockets()))
    worker.start(
        Framework(SerialRunner(), connector, "CPU", lambda: {"NumPy": np.__version__}, 0 if follows else 1 << 30)
    )


def _add(left: Summands, right: Summands) -> Summands:
    return [left[0] + right[0]]


class SerialRunner:
    """Each virtual node returns one vector."""

    count = 1
    exact = True

    def map(self, compute: Callable[[int], T], nodes: range) -> list[T]:
        return [compute(node) for node in nodes]

    def sums(
        self, compute: Callable[[int], Summands], nodes: range, virtual_nodes: int, offer: Offer | None = None
    ) -> list[Summands]:
        singles = ((range(node, node + 1), compute(node)) for node in nodes)
        return [partial for _, partial in tree.fold(singles, virtual_nodes, _add)]

    def finish(self) -> None:
        pass

    def to_tree(self, sums: Summands) -> Summands:
        return sums

    from_tree = to_tree

    def gpus(self) -> list[None]:
        return [None]

    def device_of(self, node: int, nodes: range) -> int:
        return 0

    def on_device(self, device: int, work: Callable[[], T]) -> T:
        return work()

    def is_finite(self, sums: Summands) -> bool:
        return bool(np.isfinite(sums[0]).all())

    def idleness(self, nodes: range) -> None:
        return None


class MeshReducer:
    """Every member sends every other its partial sums, and adds them all up itself."""

    def __init__(self, mesh: Mesh, shares: mapping.Mapping) -> None:
        self._mesh = mesh
        self._virtual_nodes = shares.virtual_nodes
        self._blocks = [tree.blocks(shares.nodes(rank), shares.virtual_nodes) for rank in range(mesh.size)]
        self.block_count = len(self._blocks[mesh.rank])

    def check(self) -> None:
        self.share(bytearray(1), 1)

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, np.ndarray]) -> None:
        """Nothing leaves early."""

    def sum(
        self, partials: Sequence[Summands], words: Sequence[int], overlap: Overlap
    ) -> tuple[Summands, list[list[int]]]:
        ours = np.concatenate([np.array(words, np.float32), *(partial[0] for partial in partials)])
        members = [np.frombuffer(data, np.float32) for data in self.share(bytearray(ours), ours.nbytes)]
        sums = (
            (block, [vector])
            for blocks, member in zip(self._blocks, members, strict=True)
            for block, vector in zip(blocks, member[len(words) :].reshape(len(blocks), -1), strict=True)
        )
        [(_, total)] = tree.fold(sums, self._virtual_nodes, _add)
        return total, [member[: len(words)].astype(int).tolist() for member in members]

    def share(self, data: bytearray, longest: int) -> list[bytes]:
        received = self._mesh.swap(lambda rank: memoryview(data))
        return [bytes(received.get(rank, data)) for rank in range(self._mesh.size)]


class MeshConnector:
    """Both the `Connector` and, once connected, the `Connection`."""

    name = "zeromq"

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def greeting(self) -> dict[str, int]:
        return {"port": self._mesh.port}

    def connect(
        self, membership: Membership, rank: int, handshakes: Mapping[int, Handshake], meet: Barrier
    ) -> "MeshConnector":
        members = zip(membership.members, meet(self._mesh.prepare(len(handshakes))), strict=True)
        self._mesh.form(membership.number, [Endpoint(p.id, p.address, handshakes[p.id].port, s) for p, s in members])
        return self

    def release(self) -> None:
        pass

    def abort(self, number: int) -> None:
        self._mesh.abort(number)

    def reducer(self, mapping: mapping.Mapping, on_transfer: Callable[[], None]) -> MeshReducer:
        return MeshReducer(self._mesh, mapping)

    def zero(self) -> Summands:
        return [np.zeros(1, np.float32)]
