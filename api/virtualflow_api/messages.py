"""What the operator and a worker tell each other.

The operator starts a worker with a `WorkerConfig` and its job's key in its environment, and sends its agent a
`DesiredState`. It polls the agent for a `Report`. A worker's last word is an `Outcome`, in its termination message.
Within a protocol version, fields are only added, with defaults. A worker runs users' code, so all it sends is bounded.

Every protocol keeps `REPORT_PATH`, the fields of `ReportHeader`, and an outcome's `protocol`, `verdict`, `reason` and
`message`. By these an operator knows workers that it does not speak to, and how they ended.
"""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from virtualflow_api.audit import Dispute, Position, Recomputation, Rollback, TieBreak
from virtualflow_api.bounds import Count, Name, Seconds
from virtualflow_api.history import Spike
from virtualflow_api.model import Model

PROTOCOL = 2

CONFIG_VARIABLE = "VIRTUALFLOW_WORKER"
KEY_VARIABLE = "VIRTUALFLOW_KEY"
LOG_FORMAT_VARIABLE = "VIRTUALFLOW_LOG_FORMAT"

DESIRED_STATE_PATH = "/v1/desired-state"
REPORT_PATH = "/v1/report"
MAX_MESSAGE_BYTES = 1 << 20
MAX_OUTCOME_BYTES = 4096  # The kubelet reads no more of a termination message.
MAX_ERROR = 200
MAX_METRICS = 32
MAX_WARNINGS = 8
MAX_SPIKES = 8
MAX_TEXT = 1000
MAX_VIRTUAL_NODES = 4096

# These are the reasons of the workers' warnings that the operator acts on.
CATCHING_UP = "CatchingUp"
CHECKPOINT_FAILED = "CheckpointFailed"
CHECKPOINT_MISMATCH = "CheckpointMismatch"
GPU_UNUSED = "GpuUnused"
IDLE_DEVICES = "IdleDevices"
NCCL_UNUSED = "NcclUnused"
NOT_AUDITED = "NotAudited"
NOT_CONNECTED = "NotConnected"
NVLINK_UNUSED = "NvLinkUnused"
OUTPUT_NOT_STORED = "OutputNotStored"
PEERS_UNREACHABLE = "PeersUnreachable"
STORAGE_AWAY = "StorageAway"

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Resume = Literal["IfSame", "Always", "Never"]


KEEPER_FOLDER = "/virtualflow-keeper"
LOGS_FOLDER = "logs"
"""The folder in a job's storage that has the logs of crashed workers."""
KEPT = b"kept\n"
"""The answer of the keeper, or of the writer of logs, once it has stored what it was sent."""
KEPT_RESULTS = "results"
"""The folder within `KEEPER_FOLDER` that holds the results. It is laid out like a job's folder in storage."""


class Port:
    """A worker's ports. Where its address is a folder, they are the names of Unix sockets in it."""

    AGENT = 7470
    PEER_RPC = 7471
    ENGINE = 7472


class Storage(Model):
    """Where and how a job keeps its files. Locations are paths or fsspec URLs."""

    folder: str
    """This job's own folder, which gets `checkpoints/` and `output/`."""
    earlier: str | None = None
    """The folder that holds the folders of all jobs of this name. Their names sort by age."""
    every_seconds: float = 300
    keep: int = 3
    resume: Resume = "IfSame"
    rollbacks: list[Rollback] = Field(default_factory=list)


class WorkerConfig(Model):
    """What a worker is told when it starts."""

    protocol: int = PROTOCOL
    id: int
    virtual_nodes: int
    global_batch_size: int | None = None
    engine: Literal["tensorflow", "zeromq"]
    """With `tensorflow` the worker may use NCCL, and with `zeromq` it never does."""
    given_gpu: bool = False
    """Whether the job's owner asked for a GPU, in which case the worker must not train without one."""
    listen: str = "*"
    """An IP address, `*` for all of them, or a folder for Unix sockets."""
    storage: Storage | None = None
    history: str | None = None
    """A folder in which the chief notes every step."""
    outcome_path: str
    output_link: str | None = None
    """Where to put a link to `vf.output_dir()` if that is on the worker's own disk, for `virtualflow output`."""
    abandoned_seconds: float | None = None
    """A worker that has not heard from the operator for this long checkpoints and exits."""
    audit_steps: int | None = None
    """The number of steps from one audit to the next, or None if there are no audits."""


class Peer(Model):
    """A worker, and the address at which others reach it."""

    id: int
    """The worker's number, never reused within a job."""
    address: str
    """An IP address, or a folder of Unix sockets."""


class Membership(Model):
    """Who trains together. A worker ignores a lower number than its last, or an equal one with other members."""

    number: int = 0
    """The membership's number, which rises with each new group. Dismissing leaving workers does not change it."""
    members: list[Peer] = Field(default_factory=list)
    """The workers that train, in the order in which they hold virtual nodes."""
    chief: int | None = None
    """The member that writes checkpoints and files."""
    leavers: list[Peer] = Field(default_factory=list, alias="donors")
    """The workers that are leaving but still hold the training state."""
    standbys: list[Peer] = Field(default_factory=list)
    """The workers that would only slow the group, and wait outside it."""
    interrupts: int = 0
    """Groups up to this number stop at once, instead of at a step boundary."""
    nccl_obstacle: str | None = None
    """Why the group must not use NCCL, if it must not."""

    @property
    def member_ids(self) -> list[int]:
        return [peer.id for peer in self.members]

    @property
    def leaver_ids(self) -> list[int]:
        return [peer.id for peer in self.leavers]

    @property
    def standby_ids(self) -> list[int]:
        return [peer.id for peer in self.standbys]

    @property
    def peers(self) -> list[Peer]:
        """Everyone who may hold the training state."""
        return self.members + self.leavers


class DesiredState(Model):
    """What the operator wants of a job's workers. Each message replaces the one before it."""

    protocol: int = PROTOCOL
    membership: Membership
    acting_chief: int | None = None
    """The newcomer that runs whatever chief-only code a lost chief left undone."""
    dismissed: list[int] = Field(default_factory=list)
    """The workers that are no longer needed, even to hand over state, and should exit."""
    tie_break: TieBreak | None = None
    vanished: list[int] = Field(default_factory=list)
    """Workers whose process is gone, and whose exit code has yet to say whether they completed the job."""
    keeps_results: bool = False
    """Whether the worker that completes a job with no storage must first hand its results to a keeper."""
    keeper: str | None = None
    """The keeper's address, once it runs."""


class State(StrEnum):
    """Where a worker is in its life, as the operator sees it."""

    STARTING = "Starting"
    """It is running the script up to the call that the job is in."""
    READY = "Ready"
    """It has run a warm-up step, and waits to be made a member."""
    JOINED = "Joined"
    STANDBY = "Standby"
    """It is too slow for the group. It keeps timing virtual nodes, and is Ready again when it could keep up."""
    FINISHED = "Finished"
    """Its script has ended. It keeps the final state until the job is complete."""


class WorkerWarning(Model):
    """A warning for the job's owner. It becomes an event, and a condition for as long as it is reported."""

    reason: Annotated[str, Field(pattern="^[A-Za-z]{1,64}$")]
    message: Annotated[str, Field(max_length=MAX_TEXT)]


class Progress(Model):
    """How far a worker has trained."""

    step: Count = 0
    total_steps: Count | None = None
    examples_per_second: Annotated[float, Field(ge=0)] | None = None
    digest: Digest | None = None
    """The model's digest at the moment when the last call that trains ended."""
    non_finite_step: Count | None = None
    """The step at which the loss last turned NaN or infinite."""
    metrics: Annotated[dict[Name, float], Field(max_length=MAX_METRICS)] = Field(default_factory=dict)
    """The latest logs. They come last, so that an `Outcome` that is cut short loses them and not the digest."""


class Formed(Model):
    """The last group that a worker joined."""

    number: Count
    step: Count
    virtual_nodes: Count
    pause_seconds: Seconds | None = None
    """The time from its last step in the old group until the new one could train. A newcomer has none."""
    engine: Name | None = None
    """What carries its gradients. A group of one has no engine."""


class Remap(Model):
    """The last change of the mapping within a group, which its chief reports."""

    number: Count
    step: Count
    counts: Annotated[list[Annotated[int, Field(ge=1, le=MAX_VIRTUAL_NODES)]], Field(max_length=MAX_VIRTUAL_NODES)]
    """The number of virtual nodes of each member."""


class StepTiming(Model):
    """Where a worker's time goes in a training step: medians over its latest steps in one group."""

    number: Count
    """The number of the membership in which it was measured, or 0 if a standby measured it."""
    virtual_nodes: Count
    compute_seconds: Seconds
    """The time spent running its own virtual nodes."""
    exchange_seconds: Seconds
    """The time spent exchanging sums. It includes waiting for others, so the members' minimum is the true cost."""
    step_seconds: Seconds
    """The time of the whole step, with the update and callbacks."""
    threads: Annotated[int, Field(ge=1, le=2**31)] = 1
    """How many virtual nodes it runs side by side."""

    @property
    def node_seconds(self) -> float:
        """The time that a virtual node costs the worker when all its executor threads are busy."""
        return max(1e-6, self.compute_seconds / (max(1, -(-self.virtual_nodes // self.threads)) * self.threads))


class ReportHeader(Model):
    """The fields that a report has in every protocol."""

    protocol: Count = PROTOCOL
    id: Count


class Report(ReportHeader):
    """What a worker tells the operator about itself when it is polled."""

    revision: Count = 0
    """A counter that rises with each change that the operator should act on at once. A poll waits for it."""
    state: State = State.STARTING
    devices: Name | None = None
    """A description of the devices that it computes on."""
    offers_nccl: bool = False
    seen: Count = 0
    """The number of the newest membership that it has been sent."""
    formed: Formed | None = None
    remap: Remap | None = None
    too_slow: Count = 0
    """The number of a membership whose group would be faster without this worker."""
    iterations: Count = 0
    """The number of iterations that it has run in the group that it formed last."""
    broken: Count = 0
    """The number of the last membership in which an exchange failed."""
    leaving: bool = False
    """Whether it has received SIGTERM."""
    saved: Count = 0
    """The number of the last membership for which it has finished a checkpoint as a leaving worker."""
    busy_seconds: Seconds = 0
    """How long its own share of the current step has taken so far."""
    waiting_seconds: Seconds = 0
    """How long it has waited with no word from its peers, or, when Ready, for a membership."""
    idle_seconds: Count = 0
    """The time since its last iteration, or since the end of its last call."""
    activity: Annotated[str, Field(max_length=MAX_TEXT)] = ""
    """What it is doing, and at which line of the script. It is set only while the worker is idle."""
    progress: Progress = Field(default_factory=Progress)
    step_timing: StepTiming | None = None
    checkpoint_step: Count | None = None
    warnings: Annotated[list[WorkerWarning], Field(max_length=MAX_WARNINGS)] = Field(default_factory=list)
    spikes: Annotated[list[Spike], Field(max_length=MAX_SPIKES)] = Field(default_factory=list)
    """The latest spikes of the loss or the gradient norm."""
    since: Position | None = None
    """The position at which it first joined an audited job."""
    dispute: Dispute | None = None
    recomputation: Recomputation | None = None
    has_results: bool = False
    """Whether it holds the job's results, and completes the job as soon as a keeper has taken them."""


class Verdict(StrEnum):
    """How a worker has ended."""

    COMPLETED = "Completed"
    """Its script has ended, and so has all chief-only code. With exit code 0, the job has succeeded."""
    LEFT = "Left"
    CRASHED = "Crashed"
    FATAL = "Fatal"
    """Another worker from the same template would fail in the same way."""


class Outcome(Model):
    """How and why a worker ended. The kubelet may cut off the end, so the most important fields come first."""

    protocol: Count = PROTOCOL
    verdict: Verdict
    reason: Annotated[str, Field(pattern="^[A-Za-z]{0,64}$")] = ""
    error: Annotated[str, Field(max_length=MAX_ERROR)] | None = None
    """The exception with which the traceback in `message` ends."""
    message: Annotated[str, Field(max_length=MAX_OUTCOME_BYTES)] = ""
    progress: Progress | None = None
    spikes: Annotated[list[Spike], Field(max_length=MAX_SPIKES)] = Field(default_factory=list)
