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
    """The worker group of the worker that could not be created."""


@dataclass(frozen=True)
class Placement:
    """The worker group and type of GPU of a worker. Each is empty where the job or its pool makes no such choice."""

    group: str = ""
    type: str = ""
    gang: Gang | None = field(default=None, hash=False)
    """The gang that the worker joins. It is set only for a worker that is about to be created."""


@dataclass(frozen=True)
class Contact:
    """What came of polling a worker's agent."""

    report: Report | None = None
    silent_seconds: float = 0
    """The time spent on unanswered polls since its last answer, or since this operator began to ask."""
    busy_seconds: float = 0
    """How much of that silence had passed when its process last showed that it runs."""
    refused: bool = False
    """Whether its port is closed, because the process has not opened it yet or is gone."""
    other_protocol: int | None = None
    """The protocol in which it answers, if that is not ours. It then has no `report`, and gets no desired state."""

    @property
    def lifeless_seconds(self) -> float:
        return self.silent_seconds - self.busy_seconds


@dataclass(frozen=True)
class Worker:
    """What is known of one worker's pod or process."""

    id: int
    template: str
    """The `template_hash` of the spec that it was made from."""
    address: str | None = None
    """Its address, once its trainer process has been started."""
    exit: Exit | None = None
    disrupted: bool = False
    """Whether it is being deleted, evicted or preempted, or its node is lost. Its end is then no crash."""
    lingering: bool = False
    """Whether its trainer has ended while something else, such as a sidecar, still holds its resources."""
    obstacle: Obstacle | None = None
    pid: int | None = None
    group: str = ""
    node: str | None = None
    """The hardware that a later worker can keep off: a cluster's node, or one of a machine's GPUs."""
    unplaced: bool = False
    """Whether it still has no node."""
    gated: bool = False
    """Whether it still waits for admission, by Kueue or the like."""
    draining: bool | None = None
    """Whether its node is being drained. It is None where that cannot be seen, or no other node would do."""
    ready: bool | None = None
    """Whether it is marked as holding the state. It is None where nothing reads such a mark."""
    contact: Contact = Contact()
    """What polling its agent has shown. The control loop fills this in, not the backend."""
    isolated: bool | None = None
    """Whether the job's NetworkPolicy is seen to be enforced for it, once the control loop has checked that."""


@dataclass(frozen=True)
class Share:
    """What a job's pool allows it."""

    grant: Grant | None
    """The job's grant, or None until the pool has decided."""
    room: int | None = None
    """How many workers may be created now, if that is limited. Units that were granted may still be in other hands."""
    type_label: str | None = None
    """The node label that names a GPU's type. It is set only while the pool tells types apart."""
    types: dict[int, str] = field(default_factory=dict)
    """Each worker's type, by its id."""

    def workers(self, demand: int) -> int:
        """Returns the job's size. A lower demand takes effect before the pool has answered it."""
        return min(demand, self.grant.workers) if self.grant else 0


@dataclass(frozen=True)
class NetworkTrust:
    """What a job needs before it may use NCCL."""

    needs_isolation: bool = False
    exposure: str | None = None
    """Why no NetworkPolicy can isolate the job's workers, if none can."""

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
    """Everything beside the job itself that one reconcile gets to see."""

    workers: list[Worker] = field(default_factory=list)
    refusal: Obstacle | None = None
    """Why a worker could not be created. Only the next reconcile is told."""
    share: Share | None = None
    """The job's share of its pool, or None outside a pool."""
    network: NetworkTrust = NetworkTrust()
    keeper: Keeper | None = None
    """The job's keeper. It is set only while a worker waits to hand over its results."""
