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
OUTPUT_LINES = 100
OUTPUT_BYTES = 6000
MAX_WRONG_WORKERS = 64


class Phase(StrEnum):
    """A summary of a job's state in one word."""

    PENDING = "Pending"
    RUNNING = "Running"
    RESIZING = "Resizing"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Model):
    """One fact about a job, in the usual form of a Kubernetes condition."""

    type: str
    """The name of the condition: Complete, Failed, Suspended, WorkersReady, or that of a warning."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str = ""
    """The cause, in words for a person."""
    last_transition_time: datetime
    """When `status` last changed."""


class WorkerStatus(Model):
    """What one worker is and does."""

    name: str
    """The name of the worker's pod."""
    virtual_nodes: int = 0
    """How many virtual nodes the worker runs."""
    group: str | None = None
    """The name of the worker's entry in `spec.workerGroups`."""
    devices: str | None = None
    """What the worker computes on: CPU, or its GPUs, such as `2 x NVIDIA A100`."""
    engine: str | None = None
    """What carries the worker's gradients: nccl, tcp or zeromq. A worker that trains alone has no engine."""
    speed: float | None = None
    """How many virtual nodes the worker runs in a second, not counting the time that it waits."""
    chief: bool | None = None
    """Whether this is the worker that writes checkpoints and files."""
    state: str | None = None
    """What the worker is doing, if it is outside the group."""
    pid: int | None = None
    """The worker's process id, in a local job."""


class Resize(Model):
    """One change of a job's group."""

    step: int
    """The first step of the new group."""
    from_: int = Field(alias="from")
    """The number of workers before the change."""
    to: int
    """The number of workers after the change."""
    reason: str
    """The cause: Scaled, WorkerLost, Preempted, Replaced, Regrouped, Standby, Recovered, Moved, RolledBack, Suspended
    or Resumed. Scaled also covers one of the first workers that starts late, and Preempted any worker whose pod is
    deleted."""
    pause_seconds: float
    """How long training stood still."""


class Timing(Model):
    """Where the time of a training step goes, as a group of one size measured it."""

    workers: int
    """The size of the group."""
    node_seconds: float
    """The time to run one virtual node."""
    exchange_seconds: float
    """The time to exchange gradients."""
    other_seconds: float
    """The time for the update and callbacks, which does not depend on the number of workers."""
    time: datetime | None = None
    """When it was measured."""

    def step_seconds(self, virtual_nodes: int, workers: int) -> float:
        longest_share = -(-virtual_nodes // workers)
        return self.node_seconds * longest_share + self.other_seconds + (self.exchange_seconds if workers > 1 else 0)


class Grant(Model):
    """The share of its pool that a job is given."""

    workers: int
    """How many workers the pool lets the job have."""
    types: dict[str, int] | None = None
    """How many of those workers are on each type of GPU, if the pool chooses types."""
    reason: str
    """The cause: FullDemand, Shared, NoGain, Queued, Preempted, NeverFits, NotAllowed, NoResource, NoPool or
    Suspended."""
    message: str = ""
    """The cause, in words for a person."""
    since: datetime
    """When the job last got its first worker or lost its last, or else when it was created."""


class LastOutput(Model):
    """The last output of a worker whose pod is gone."""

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
    """The size of the group before the change."""
    furthest_step: int | None = None
    """The highest step that the job had reached when the newest membership was decided."""


class WrongWorker(Model):
    """A worker that an audit has caught."""

    name: str
    """The name of the worker's pod."""
    node: str | None = None
    """The node on which the worker ran. The job's later pods keep off that node."""
    gpu: str | None = None
    """The UUID of the GPU, as nvidia-smi gives it."""
    step: int
    """The step at which the worker was caught."""


class OpenDispute(Model):
    """A dispute that a tie-break has yet to settle."""

    dispute: Dispute
    tie_break: TieBreak = Field(alias="hearing")
    since: datetime
    nodes: dict[int, str] = Field(default_factory=dict)
    """The node of each suspect, by its id."""


class AuditLedger(Model):
    """What the operator remembers of a job's audits."""

    open: OpenDispute | None = None
    first_positions: dict[str, Position] = Field(default_factory=dict)
    """The position at which a worker first joined, for each node."""
    rollbacks: list[Rollback] = Field(default_factory=list)
    repeats: int = 0
    """The number of tie-breaks in a row, with little progress between them."""
    last_step: int = 0
    """The step of the last tie-break."""


class RepeatedError(Model):
    """A mistake in the script that the latest crashes have in common."""

    mistake: str
    """The exception's class and the script's line."""
    times: int = 0
    """How often all workers have raised it."""
    until: int | None = None
    """The workers with lower ids must raise it for that to count once more."""
    nodes: list[str] = Field(default_factory=list)
    """Where it was raised. New pods prefer other nodes, in case these are at fault."""


class Ledger(Model):
    """What the operator needs to carry on after a restart. It is not meant for users, and its fields may change."""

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
    joined_template: str = ""
    """A hash of the template whose workers have last got as far as joining the group."""
    repeated_error: RepeatedError | None = None
    """The exception that workers keep raising, unless the job has made progress since."""
    memory_kills: int = 0
    """The number of incidents in a row in which workers ran out of memory."""
    last_memory_kill: datetime | None = None
    """When the last of those incidents began."""
    next_memory_kill: int = 0
    """The first worker started since then."""
    guarded: bool = False
    """Whether evictions must leave the job one worker that holds the state."""
    gang: Gang | None = None
    """The job's gang, if Kueue admits its workers together."""
    queued_since: datetime | None = None
    """When a job that had started went back into a queue, if it is still there."""
    queued_seconds: int = 0
    """The job's earlier time in queues since `startTime`."""
    backoff_level: int = Field(default=0, alias="setbacks")
    """The number of workers in a row that failed. The delay before the next one grows with it."""
    not_before: datetime | None = None
    """No worker is started before this time."""
    regroups: int = 0
    """The number of groups in a row that were formed and did not take a step."""
    template: str = ""
    """A hash of the template whose workers `backoff_level` counts."""
    unschedulable: dict[str, datetime] = Field(default_factory=dict)
    """The time at which each worker group began to be short of nodes."""
    audit: AuditLedger | None = None
    """The job's disputes, and the checkpoints that they have made void."""
    spike_step: int = 0
    """The step of the last spike in the history."""


class JobStatus(Model):
    """What a job is doing."""

    phase: Phase = Phase.PENDING
    """The job's state in one word: Pending, Running, Resizing, Suspended, Succeeded or Failed."""
    conditions: list[Condition] = Field(default_factory=list)
    """The job's conditions. Complete and Failed end a job, WorkersReady says what holds up a worker, and the others are
    warnings."""
    observed_generation: int = 0
    """The generation of the spec that this status reflects."""
    replicas: int = 0
    """The number of workers now in the group. A finished job keeps its last count."""
    selector: str = ""
    """The label selector of the job's pods."""
    step: int = 0
    """The number of steps taken, over all calls that train."""
    total_steps: int | None = None
    """The step at which the current call of `vf.fit` or `vf.epochs` will end, if known."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The latest training logs. Values that are not finite are left out."""
    examples_per_second: float | None = None
    """The recent throughput of the whole job."""
    seconds_left: int | None = None
    """The estimated time until `totalSteps`, at the speed of recent training steps. Validation is not counted."""
    digest: str | None = None
    """The SHA-256 of the weights and optimizer state when the last `vf.fit` or `vf.epochs` ended. It is set when the
    job succeeds. What the script does to the model afterwards, such as loading other weights, is not in it."""
    workers: list[WorkerStatus] = Field(default_factory=list)
    """The members of the group."""
    devices: str | None = None
    """The members' devices, in one line."""
    engine: str | None = None
    """What carries the members' gradients."""
    other_workers: list[WorkerStatus] = Field(default_factory=list)
    """The workers that are starting, leaving or on standby."""
    resizes: list[Resize] = Field(default_factory=list)
    """The latest 20 changes of the group, oldest first."""
    grant: Grant | None = None
    """The job's share of its pool."""
    timings: list[Timing] = Field(default_factory=list)
    """Where a step's time goes, for each of the latest group sizes. Only a job in a pool has these."""
    node_seconds: dict[str, float] | None = None
    """The time of a virtual node on each type of GPU that the job has had. It is set only if the job's pool chooses
    types."""
    failures: int = 0
    """The number of crashes since the job last made progress. Workers that crash together count once. The job fails
    when this exceeds `backoffLimit`."""
    last_failure: str | None = None
    """What became of the last worker that crashed."""
    last_outputs: list[LastOutput] | None = None
    """The last output of the latest 8 workers that crashed, or whose pod was removed when the job ended. `virtualflow
    logs` prints it."""
    wrong_workers: list[WrongWorker] | None = None
    """The latest 64 workers that audits have caught."""
    checkpoint_step: int | None = None
    """The step of the newest checkpoint."""
    checkpoint_time: datetime | None = None
    """When the operator learnt of the newest checkpoint."""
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

    @property
    def suspect_nodes(self) -> set[str]:
        """The nodes that may be the cause of an open dispute or of a repeated error."""
        error = self.ledger.repeated_error
        return {*(self.dispute.nodes.values() if self.dispute else ()), *(error.nodes if error else ())}

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)
