"""What the reconcile is told of a job's workers."""

from dataclasses import dataclass, field

from virtualflow_api.messages import Report
from virtualflow_api.status import Gang, Grant


@dataclass(frozen=True)
class Exit:
    """How a worker's trainer process ended."""

    code: int | None
    """Its exit code, 128 + N for signal N, or None if nobody saw it."""
    message: str = ""
    """Its termination message: an `Outcome` as JSON, or else the end of its log."""
    reason: str = ""
    """The platform's word for it, such as OOMKilled."""


@dataclass(frozen=True)
class Obstacle:
    """Why a worker cannot be created or cannot start."""

    reason: str
    """One word in CamelCase, such as ImagePullBackOff, Unschedulable, QuotaExceeded or InvalidTemplate."""
    message: str
    group: str = ""
    """The worker group of a worker that could not be created."""


@dataclass(frozen=True)
class Placement:
    """What kind of worker one is. Each is empty where the job or its pool makes no such choice."""

    group: str = ""
    type: str = ""
    gang: Gang | None = field(default=None, hash=False)
    """Only of a worker that is about to be created."""


@dataclass(frozen=True)
class Contact:
    """What came of polling a worker's agent."""

    report: Report | None = None
    silent_seconds: float = 0
    """Time spent on unanswered polls since its last answer, or since this operator began to ask."""
    busy_seconds: float = 0
    """How much of that silence had passed when its process last showed that it runs."""
    refused: bool = False
    """Its port is closed: the process has not opened it yet, or is gone."""
    other_protocol: int | None = None
    """The protocol in which it answers, if that is not the operator's. It then has no `report`, and gets no orders."""

    @property
    def lifeless_seconds(self) -> float:
        return self.silent_seconds - self.busy_seconds


@dataclass(frozen=True)
class Worker:
    id: int
    template: str
    """The `template_hash` of the spec that it was made from."""
    address: str | None = None
    """Set once its trainer process has been started."""
    exit: Exit | None = None
    disrupted: bool = False
    """It is being deleted, evicted or preempted, or its node is lost. However it ends, that is no crash."""
    lingering: bool = False
    """Its trainer has ended, but something else, such as a sidecar, still holds its resources."""
    obstacle: Obstacle | None = None
    pid: int | None = None
    group: str = ""
    node: str | None = None
    """The hardware that a later worker can keep off: a cluster's node, or one of a machine's GPUs."""
    unplaced: bool = False
    """It has no node yet."""
    gated: bool = False
    """It has yet to be admitted, by Kueue or the like."""
    draining: bool | None = None
    """Its node is being emptied. None where that cannot be seen, or no other node would do."""
    ready: bool | None = None
    """Whether it is marked as one that holds the state. None where nothing reads such a mark."""
    contact: Contact = Contact()
    """Filled in by the control loop, not by the backend."""
    isolated: bool | None = None
    """Whether the job's NetworkPolicy is seen to be enforced for it, once the control loop has checked that."""


@dataclass(frozen=True)
class Share:
    """What a job's pool allows it."""

    grant: Grant | None
    """None until the pool has decided."""
    room: int | None = None
    """How many workers may be created now, if that is limited. Units that were granted may still be in other hands."""
    type_label: str | None = None
    """Set while the pool tells types of GPU apart."""
    types: dict[int, str] = field(default_factory=dict)
    """Each worker's type, by its id."""

    def workers(self, demand: int) -> int:
        """A lower demand takes effect before the pool has answered it."""
        return min(demand, self.grant.workers) if self.grant else 0


@dataclass(frozen=True)
class NetworkTrust:
    """What a job needs before it may use NCCL."""

    needs_isolation: bool = False
    exposure: str | None = None
    """Why no NetworkPolicy can isolate its workers, if so."""

    @property
    def checks_isolation(self) -> bool:
        return self.needs_isolation and not self.exposure


@dataclass(frozen=True)
class Keeper:
    """The pod that keeps the results of a job with no storage."""

    address: str | None = None
    obstacle: Obstacle | None = None


@dataclass(frozen=True)
class View:
    workers: list[Worker] = field(default_factory=list)
    refusal: Obstacle | None = None
    """Set once, after a worker could not be created."""
    share: Share | None = None
    """None outside a pool."""
    network: NetworkTrust = NetworkTrust()
    keeper: Keeper | None = None
    """Set while a worker waits to hand over its results."""
