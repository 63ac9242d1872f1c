"""What can happen to a worker, and what it may have to do about it. `lifecycle.advance` leads from one to the other."""

from dataclasses import dataclass

from virtualflow_api.messages import DesiredState, Formed, State

# These events come from outside, at any time.


@dataclass(frozen=True)
class DesiredStateArrived:
    """The operator has sent the desired state."""

    desired: DesiredState


@dataclass(frozen=True)
class Terminated:
    """The process has been sent SIGTERM."""


@dataclass(frozen=True)
class HandoverOverdue:
    """The operator has had its time to answer a SIGTERM."""


@dataclass(frozen=True)
class OperatorLost:
    """The operator has made no request for too long."""


# These events come from the script's thread, as it does the work of a stage.


@dataclass(frozen=True)
class FellBehind:
    """A newcomer would not catch up with the group unless that waits for it."""


@dataclass(frozen=True)
class CallPrepared:
    """The task is prepared, so the worker is ready to take part in the call."""

    superseded: bool = False
    """Whether the last iteration of the call before showed that the group is superseded."""


@dataclass(frozen=True)
class Idle:
    """It has offered its state as a leaving worker, or a wait has ended."""


@dataclass(frozen=True)
class StateAcquired:
    """It has the group's state: from a peer, a checkpoint or its own script."""


@dataclass(frozen=True)
class StateUnusable:
    """Nobody holds the job's state, and its own is past chief-only code that may never have run."""


@dataclass(frozen=True)
class GroupFormed:
    """All members have the same state, and are connected."""

    formed: Formed | None = None
    """This is None if the group of the last call has only gone on into this one."""


@dataclass(frozen=True)
class IterationEnded:
    """The worker has run an iteration to its end."""

    superseded: bool = False
    """The iteration's exchange showed that every member has been sent a newer membership."""
    can_redo: bool = False
    """Whether the next iteration would redo a broken exchange in another group, as the script's own loop does."""


@dataclass(frozen=True)
class ExchangeFailed:
    """An exchange has failed, but the worker stays in its group while it looks for a member that has the result."""

    cause: str = ""


@dataclass(frozen=True)
class GroupBroke:
    """An exchange has failed, or the group could not form."""

    cause: str = ""


@dataclass(frozen=True)
class ResultsDiffered:
    """An audit has found that members' results differ."""


@dataclass(frozen=True)
class SaveEnded:
    """An attempt to write a checkpoint has ended."""

    succeeded: bool


@dataclass(frozen=True)
class DryRunEnded:
    """A standby has timed itself."""

    keeps_up: bool


@dataclass(frozen=True)
class CallEnded:
    """The journal has the call's record, whether this worker took part to the end or the others finished first."""


@dataclass(frozen=True)
class CallFailed:
    """A call has raised an error."""

    error: BaseException


@dataclass(frozen=True)
class ErrorCaught:
    """The script goes on after an error that its own code raised. The journal has that call's record."""


@dataclass(frozen=True)
class ScriptEnded:
    """The script has ended with exit code 0."""


@dataclass(frozen=True)
class LeftToOthers:
    """Its script's end does not complete the job, and its files and checkpoints are written."""


WorkerEvent = (
    DesiredStateArrived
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
    | ExchangeFailed
    | GroupBroke
    | ResultsDiffered
    | SaveEnded
    | DryRunEnded
    | CallEnded
    | CallFailed
    | ErrorCaught
    | ScriptEnded
    | LeftToOthers
)

# These are the effects, which are carried out at once, on the thread that brought the event.


@dataclass(frozen=True)
class ReportState:
    """Tell the operator this worker's state, and the group that it has formed, if any."""

    state: State
    formed: Formed | None = None


@dataclass(frozen=True)
class ReportBroken:
    """Tell the operator that the group of this number has broken up."""

    number: int
    cause: str


@dataclass(frozen=True)
class ReportSaved:
    """Tell the operator that the state is stored, as the membership of this number asks."""

    number: int


@dataclass(frozen=True)
class AskForHandover:
    """Tell the operator that this worker is leaving, and see to it that `HandoverOverdue` follows."""


@dataclass(frozen=True)
class AbortExchanges:
    """Make transfers fail, both those under way and later ones."""

    number: int
    """The exchanges of all groups up to this number are aborted."""


@dataclass(frozen=True)
class DropState:
    """Offer the worker's state to nobody any more, since it grows old from here on."""


@dataclass(frozen=True)
class EndProcess:
    """End the process, once the checkpoints under way are written."""


Effect = ReportState | ReportBroken | ReportSaved | AskForHandover | AbortExchanges | DropState | EndProcess
