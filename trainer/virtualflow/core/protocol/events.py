"""What can happen to a worker, and what it may have to do about it. `lifecycle.advance` leads from one to the other."""

from dataclasses import dataclass

from virtualflow_api.messages import DesiredState, Formed, State

# From outside, at any time.


@dataclass(frozen=True)
class Ordered:
    desired: DesiredState


@dataclass(frozen=True)
class Terminated:
    """SIGTERM."""


@dataclass(frozen=True)
class HandoverOverdue:
    """The operator has had its time to answer a SIGTERM."""


@dataclass(frozen=True)
class OperatorLost:
    pass


# From the script's thread, as it does the work of a stage.


@dataclass(frozen=True)
class FellBehind:
    """A newcomer would not catch up with the group unless that waits for it."""


@dataclass(frozen=True)
class CallPrepared:
    superseded: bool = False
    """Whether the last tick of the call before showed that the group is superseded."""


@dataclass(frozen=True)
class Idle:
    """It has done a donor's part, or a wait has ended."""


@dataclass(frozen=True)
class StateAcquired:
    """It has the group's state: from a peer, a checkpoint or its own script."""


@dataclass(frozen=True)
class StateUnusable:
    """Nobody holds the job's state, and its own is past chief-only code that may never have run."""


@dataclass(frozen=True)
class GroupFormed:
    formed: Formed | None = None
    """None if the group of the last call has only gone on into this one."""


@dataclass(frozen=True)
class IterationEnded:
    superseded: bool = False
    """The tick's exchange showed that every member has been sent a newer membership."""


@dataclass(frozen=True)
class GroupBroke:
    cause: str = ""


@dataclass(frozen=True)
class ResultsDiffered:
    """An audit has found that."""


@dataclass(frozen=True)
class SaveEnded:
    succeeded: bool


@dataclass(frozen=True)
class TrialEnded:
    keeps_up: bool


@dataclass(frozen=True)
class CallEnded:
    """The journal has the call's record, whether this worker took part to the end or the others finished first."""


@dataclass(frozen=True)
class CallFailed:
    error: BaseException


@dataclass(frozen=True)
class ErrorCaught:
    """The script goes on after an error that its own callback raised. The journal has that call's record."""


@dataclass(frozen=True)
class ScriptEnded:
    """With exit code 0."""


@dataclass(frozen=True)
class LeftToOthers:
    """Its script's end does not complete the job, and its files and checkpoints are written."""


WorkerEvent = (
    Ordered
    | Terminated
    | HandoverOverdue
    | OperatorLost
    | FellBehind
    | CallPrepared
    | Idle
    | StateAcquired
    | StateUnusable
    | GroupFormed
    | IterationEnded
    | GroupBroke
    | ResultsDiffered
    | SaveEnded
    | TrialEnded
    | CallEnded
    | CallFailed
    | ErrorCaught
    | ScriptEnded
    | LeftToOthers
)

# Effects, which are carried out at once, on the thread that brought the event.


@dataclass(frozen=True)
class ReportState:
    state: State
    formed: Formed | None = None


@dataclass(frozen=True)
class ReportBroken:
    number: int
    cause: str


@dataclass(frozen=True)
class ReportSaved:
    number: int


@dataclass(frozen=True)
class AskForHandover:
    """Tell the operator that this worker is leaving, and see to it that `HandoverOverdue` follows."""


@dataclass(frozen=True)
class AbortExchanges:
    number: int
    """Those of groups up to this number."""


@dataclass(frozen=True)
class DropState:
    """Its state grows old from here on, and must be offered to nobody."""


@dataclass(frozen=True)
class EndProcess:
    """Once checkpoints under way are written."""


Effect = ReportState | ReportBroken | ReportSaved | AskForHandover | AbortExchanges | DropState | EndProcess
