"""A worker's engines, and which of them a group uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from virtualflow.engines import nccl
from virtualflow.engines.engine import Endpoint, Engine, HostEngine
from virtualflow.engines.nccl import NcclEngine
from virtualflow.errors import FatalError
from virtualflow.task import Tree
from virtualflow_api.messages import Membership


@dataclass(frozen=True)
class Engines:
    host: HostEngine
    nccl: NcclEngine | None = None
    """None without a GPU, and in an encrypted job."""

    def greeting(self) -> Tree:
        """This worker's part of its hello."""
        return {"port": self.host.port, "nccl": self.nccl and self.nccl.credentials()}

    def abort(self, number: int) -> None:
        self.host.abort(number)
        if self.nccl:
            self.nccl.abort(number)

    def release(self) -> None:
        if self.nccl:
            self.nccl.release()

    def why_not_nccl(self, hellos: Mapping[int, Tree]) -> str | None:
        """Given the members' hellos. None if the group uses NCCL, or if this worker never could."""
        if self.nccl is None:
            return None
        if earlier := [w for w, hello in hellos.items() if "nccl" not in hello and hello["numerics"]["GPU"]]:
            raise FatalError(
                f"Worker {earlier[0]} runs VirtualFlow 0.2.0 on a GPU, whose exchange is another than this release's. "
                "To change the release, suspend the job, and resume it from its checkpoint.",
                "ReleaseMismatch",
            )
        return nccl.obstacle({worker: hello.get("nccl") for worker, hello in hellos.items()})

    def form(
        self, membership: Membership, rank: int, hellos: Mapping[int, Tree], meet: Callable[[Tree], list[Tree]]
    ) -> Engine:
        """`meet` posts a value, waits for every member to post one, and returns them by rank."""
        if self.nccl and not self.why_not_nccl(hellos):
            invitation, *_ = meet(self.nccl.invite() if rank == 0 else True)
            self.nccl.form(membership.number, len(hellos), rank, invitation)
            return self.nccl
        endpoints = [Endpoint(peer.id, peer.address, hellos[peer.id]["port"]) for peer in membership.members]
        self.host.form(membership.number, endpoints)
        meet(True)
        return self.host
