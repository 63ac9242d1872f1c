"""A job's status: what its owner reads, and all that the operator remembers."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from virtualflow_api.audit import Dispute, Position, Rollback, TieBreak
from virtualflow_api.history import History
from virtualflow_api.messages import Membership
from virtualflow_api.model import Model

MAX_RESIZES = 20
MAX_OUTPUTS = 8
MAX_WRONG_WORKERS = 64


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESIZING = "Resizing"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Model):
    type: str
    """Complete, Failed, Suspended, WorkersReady, or the name of a warning."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, for a person."""
    last_transition_time: datetime
    """When `status` last changed."""


class WorkerStatus(Model):
    name: str
    """The name of the worker's pod."""
    virtual_nodes: int = 0
    """Its share: how many virtual nodes it runs."""
    group: str | None = None
    """Its entry in `spec.workerGroups`."""
    devices: str | None = None
    """What it computes on: CPU, or its GPUs, such as `2 x NVIDIA A100`."""
    engine: str | None = None
    """What carries its gradients: nccl, tcp or zeromq. A worker that trains alone has none."""
    speed: float | None = None
    """Virtual nodes a second, counting its own work and no waiting."""
    chief: bool | None = None
    """True for the worker that writes checkpoints and files."""
    state: str | None = None
    """For a worker outside the group: what it is doing."""
    pid: int | None = None
    """Its process id, in a local job."""


class Resize(Model):
    step: int
    """The first step of the new group."""
    from_: int = Field(alias="from")
    """Workers before."""
    to: int
    """Workers after."""
    reason: str
    """Scaled, WorkerLost, Preempted, Replaced, Regrouped, Standby, Recovered, Moved, RolledBack, Suspended or
    Resumed. Scaled is also for a first worker that starts late, and Preempted for any whose pod is deleted."""
    pause_seconds: float
    """How long training stood still."""


class Timing(Model):
    """A training step, as a group of one size measured it."""

    workers: int
    """The size of the group."""
    node_seconds: float
    """Running one virtual node."""
    exchange_seconds: float
    """Exchanging gradients."""
    other_seconds: float
    """The update and callbacks, which no worker count changes."""
    time: datetime | None = None
    """When it was measured."""

    def step_seconds(self, virtual_nodes: int, workers: int) -> float:
        longest_share = -(-virtual_nodes // workers)
        return self.node_seconds * longest_share + self.other_seconds + (self.exchange_seconds if workers > 1 else 0)


class Grant(Model):
    workers: int
    """How many workers the pool lets the job have."""
    types: dict[str, int] | None = None
    """How many of them on each type of GPU, if the pool chooses that."""
    reason: str
    """Why: FullDemand, Shared, NoGain, Queued, Preempted, NeverFits, NotAllowed, NoResource, NoPool or Suspended."""
    message: str = ""
    """Why, for a person."""
    since: datetime
    """When the job last got its first worker or lost its last, or else when it was created."""


class LastOutput(Model):
    name: str
    """The name of the worker's pod."""
    text: str
    """The end of what its trainer printed."""


class Gang(Model):
    """Workers that Kueue admits together."""

    first: int
    """The id of its first worker, which names it."""
    seats: list[int]
    """Its workers. One that is lost is replaced in its seat."""
    groups: list[str] = Field(default_factory=list)
    """The worker group of each seat."""
    template: str = ""
    """A hash of the template that Kueue has reserved quota for."""


class Change(Model):
    """A membership that is not yet in effect."""

    reason: str
    """What the entry in `resizes` will say."""
    since: datetime
    """When it was decided."""
    workers: int
    """The size of the group before."""
    furthest_step: int | None = None
    """The highest step that the job had reached when the newest membership was decided."""


class WrongWorker(Model):
    """A worker that an audit has caught."""

    name: str
    """The name of its pod."""
    node: str | None = None
    """Where it ran. The job's later pods keep off that node."""
    gpu: str | None = None
    """The UUID of the GPU, as nvidia-smi gives it."""
    step: int
    """At which it was caught."""


class OpenDispute(Model):
    dispute: Dispute
    tie_break: TieBreak = Field(alias="hearing")
    since: datetime
    nodes: dict[int, str] = Field(default_factory=dict)
    """Of the suspects."""


class AuditLedger(Model):
    open: OpenDispute | None = None
    first_positions: dict[str, Position] = Field(default_factory=dict)
    """Where a worker on each node first joined."""
    rollbacks: list[Rollback] = Field(default_factory=list)
    repeats: int = 0
    """Hearings in a row that the job has not got well past."""
    last_step: int = 0
    """Of the last hearing."""


class Ledger(Model):
    """What the operator needs to carry on after a restart. Not for users: its fields may change."""

    version: int = 1
    """The format of this record."""
    next_worker: int = 0
    """The id of the next worker."""
    acting_chief: int | None = Field(default=None, alias="standIn")
    """The newcomer that runs chief-only code left undone."""
    change: Change | None = None
    """The change of membership under way."""
    retired: list[int] = Field(default_factory=list)
    """Workers that are accounted for and may never join, kept until they are gone."""
    furthest_step: int = 0
    """The highest step that the job has reached."""
    failure_step: int = 0
    """`furthestStep` at the last crash."""
    replacements_from: int | None = None
    """The first worker started since one fell silent, unless the job has made progress since."""
    next_incident: int = 0
    """The first worker started since the last crash that counted. Crashes of older ones are part of that incident."""
    memory_kills: int = 0
    """Incidents in a row in which workers ran out of memory."""
    last_memory_kill: datetime | None = None
    """When the last of those began."""
    next_memory_kill: int = 0
    """The first worker started since then."""
    guarded: bool = False
    """Evictions must leave the job one worker that holds the state."""
    gang: Gang | None = None
    """Of a job that Kueue admits."""
    queued_since: datetime | None = None
    """Set while a job that has started is back in a queue."""
    queued_seconds: int = 0
    """Its earlier time in queues since `startTime`."""
    backoff_level: int = Field(default=0, alias="setbacks")
    """Workers in a row that failed. The delay before the next one grows with it."""
    not_before: datetime | None = None
    """No worker is started before this time."""
    regroups: int = 0
    """Groups formed in a row that did not take a step."""
    template: str = ""
    """A hash of the template that `backoff_level` speaks of."""
    unschedulable: dict[str, datetime] = Field(default_factory=dict)
    """Since when each worker group has been short of nodes."""
    audit: AuditLedger | None = None
    """Disputes, and what they have made void."""
    spike_step: int = 0
    """Of the last spike in the history."""


class JobStatus(Model):
    phase: Phase = Phase.PENDING
    """Pending, Running, Resizing, Suspended, Succeeded or Failed."""
    conditions: list[Condition] = Field(default_factory=list)
    """Complete and Failed end a job. WorkersReady says what holds up a worker. Others are warnings."""
    observed_generation: int = 0
    """The generation of the spec that this status answers."""
    replicas: int = 0
    """Workers now in the group. A finished job keeps its last count."""
    selector: str = ""
    """The label selector of the job's pods."""
    step: int = 0
    """Steps taken, over all `fit` calls."""
    total_steps: int | None = None
    """The step at which the current `fit` call will end, if known."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The latest training logs. Values that are not finite are left out."""
    examples_per_second: float | None = None
    """Recent throughput."""
    seconds_left: int | None = None
    """Until `totalSteps`, at the pace of recent training steps. Validation is not counted."""
    digest: str | None = None
    """At the end: the SHA-256 of the weights and optimizer state when the last `vf.fit` returned. What the script does
    to the model afterwards, such as loading other weights, is not in it."""
    workers: list[WorkerStatus] = Field(default_factory=list)
    """The members of the group."""
    devices: str | None = None
    """The members' devices, in one line."""
    engine: str | None = None
    """The members' engine."""
    other_workers: list[WorkerStatus] = Field(default_factory=list)
    """Workers that are starting, leaving or on standby."""
    resizes: list[Resize] = Field(default_factory=list)
    """The latest 20 changes of the group, oldest first."""
    grant: Grant | None = None
    """The job's share of its pool."""
    timings: list[Timing] = Field(default_factory=list)
    """Where a step's time goes, for each of the latest group sizes. Only for a job in a pool."""
    node_seconds: dict[str, float] | None = None
    """The time of a virtual node on each type of GPU that the job has had. Only where its pool chooses types."""
    failures: int = 0
    """Crashes since the job last made progress, with those of one incident counted once. Above `backoffLimit`, the
    job fails."""
    last_failure: str | None = None
    """What became of the last worker that crashed."""
    last_outputs: list[LastOutput] | None = None
    """The last output of the latest 8 workers that crashed, or whose pod went with the job's end. `virtualflow logs`
    prints it."""
    wrong_workers: list[WrongWorker] | None = None
    """The latest 64 workers that audits have caught."""
    checkpoint_step: int | None = None
    """The step of the newest checkpoint."""
    checkpoint_time: datetime | None = None
    """When the operator learnt of it."""
    start_time: datetime | None = None
    """When the job was started or last resumed. A job in a queue starts when its first worker is admitted."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    history: History | None = None
    """A thinned history, which `virtualflow report` draws."""
    membership: Membership = Field(default_factory=Membership)
    """The newest membership."""
    ledger: Ledger = Field(default_factory=Ledger)
    """The operator's own records."""

    @property
    def dispute(self) -> OpenDispute | None:
        return self.ledger.audit.open if self.ledger.audit else None

    @property
    def wrong_nodes(self) -> set[str]:
        return {worker.node for worker in self.wrong_workers or [] if worker.node}

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)
