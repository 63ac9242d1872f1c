"""A worker's life as a state machine: `advance` takes a state and an event, and returns the next state and effects.

The script's thread does the work of the current stage, and its events alone move the worker from stage to stage. Events
from outside only change what it will decide next, abort its exchanges, or end the process.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from virtualflow.core.protocol import events
from virtualflow.core.protocol.events import Effect, WorkerEvent
from virtualflow_api.audit import TieBreak
from virtualflow_api.messages import DesiredState, Membership, State


class Stage(Enum):
    """What a worker's script thread is doing."""

    SCRIPT = auto()
    """It is running the script's own code, replaying a finished call, or preparing a new one."""
    WAITING = auto()
    """It is in a call, and waits until a membership names it."""
    FORMING = auto()
    """It is agreeing with the members on the state, and connecting to them."""
    TRAINING = auto()
    HANDING_OVER = auto()
    """It is offering its state to a group that it is no member of."""
    SAVING = auto()
    """It is writing a checkpoint, because there is nobody to hand its state to."""
    STANDBY = auto()
    """It is too slow for the group, and times itself."""
    DISPUTING = auto()
    """An audit has ended all training. It computes what a tie-break asks of it, and waits to be dismissed."""
    ENDING = auto()
    """Its script has ended. It stores its files, and finds out whether that completes the job."""
    FINISHED = auto()
    """It keeps the final state, in case the chief is lost before its script ends."""
    FAILED = auto()
    """A call raised an error, so it is out of step with the job, unless that was the script's own and is caught."""
    EXITING = auto()


class Departure(Enum):
    """How far a worker has got with leaving the job."""

    NONE = auto()
    REQUESTED = auto()
    """It has had SIGTERM, and waits to be named a leaving worker."""
    ARRANGED = auto()
    ABANDONED = auto()
    """It has to go, and the operator is not there to arrange it."""


_NO_MEMBERSHIP = Membership()


@dataclass(frozen=True)
class Lifecycle:
    """Everything on which a worker's next move depends."""

    worker: int
    has_storage: bool
    stage: Stage = Stage.SCRIPT
    departure: Departure = Departure.NONE
    reported: State = State.STARTING
    desired: DesiredState | None = None
    holds_state: bool = False
    """Whether it has been given the job's state, or has originated it."""
    membership: Membership = field(default_factory=Membership)
    """The last membership that it has acted on, as a member or a leaving worker."""
    in_group: bool = False
    """Whether that membership's group has formed, and this worker has not left it. A group outlasts a call."""
    last_stale: int = 0
    """The number of the highest membership that it has finished with, and will not act on again."""
    failure: BaseException | None = None
    tie_break: TieBreak | None = None
    """Once it has been told of a tie-break, no desired state that arrives late takes that back."""
    keeper: str | None = None
    """The last address of the keeper that it has been told of."""

    @property
    def newest(self) -> Membership:
        return self.desired.membership if self.desired else _NO_MEMBERSHIP

    @property
    def abandoned(self) -> bool:
        return self.departure == Departure.ABANDONED

    @property
    def needs_keeper(self) -> bool:
        return self.desired is not None and self.desired.keeps_results

    @property
    def must_stop(self) -> bool:
        return self.abandoned or self.tie_break is not None

    @property
    def recomputes(self) -> bool:
        is_outside = all(peer.id != self.worker for peer in self.newest.peers)
        return self.tie_break is not None and (is_outside or self.worker in self.tie_break.members)

    @property
    def is_standby(self) -> bool:
        """A worker that is named a standby hands over first, until the group has formed without it."""
        newest = self.newest
        return self.worker in newest.standby_ids and self.worker not in newest.leaver_ids and not self.must_stop

    @property
    def has_new_role(self) -> bool:
        """Whether it has a reason to stop waiting."""
        named = self.newest.number > self.last_stale and any(peer.id == self.worker for peer in self.newest.peers)
        return named or self.must_stop or self.is_standby

    @property
    def has_ended(self) -> bool:
        return self.stage in (Stage.ENDING, Stage.FINISHED)

    def is_interrupted(self, number: int) -> bool:
        """Whether the group of this number must stop at once."""
        return self.must_stop or (self.desired is not None and self.desired.membership.interrupts >= number)

    def hands_over_to(self, number: int) -> bool:
        return self.last_stale == number == self.membership.number and self.worker in self.membership.leaver_ids


Transition = tuple[Lifecycle, list[Effect]]


def advance(life: Lifecycle, event: WorkerEvent) -> Transition:
    if life.stage == Stage.EXITING:
        return life, []
    life, effects = _react(life, event)
    dismissed = life.desired is not None and life.worker in life.desired.dismissed
    if life.stage != Stage.EXITING and (dismissed or (life.abandoned and not _is_needed(life))):
        return replace(life, stage=Stage.EXITING), [*effects, events.EndProcess()]
    return life, effects


def _react(life: Lifecycle, event: WorkerEvent) -> Transition:
    match life.stage, event:
        case Stage.TRAINING, events.IterationEnded(superseded, can_redo):
            if can_redo and not superseded and _regroups_within_iteration(life):
                return life, []
            return _next_role(life) if _group_is_over(life, superseded) else (life, [])

        case _, events.DesiredStateArrived(desired):
            return _take_desired_state(life, desired)
        case _, events.Terminated():
            return _ask_for_handover(life)
        case _, events.HandoverOverdue():
            return _abandon(life) if life.departure == Departure.REQUESTED else (life, [])
        case _, events.OperatorLost():
            return _abandon(life)

        case Stage.SCRIPT, events.FellBehind():
            return _report(life, State.READY) if life.reported == State.STARTING else (life, [])
        case Stage.SCRIPT, events.CallPrepared(superseded):
            return _enter_call(life, superseded)
        case Stage.WAITING | Stage.HANDING_OVER | Stage.STANDBY, events.Idle():
            return _next_role(life)
        case Stage.FORMING, events.StateAcquired():
            return replace(life, holds_state=True), []
        case Stage.FORMING, events.StateUnusable():
            return replace(life, stage=Stage.EXITING), [events.EndProcess()]
        case Stage.FORMING, events.GroupFormed(formed):
            joined = replace(life, stage=Stage.TRAINING, in_group=True, reported=State.JOINED)
            return joined, [events.ReportState(State.JOINED, formed)] if formed else []
        case Stage.TRAINING, events.ExchangeFailed(cause):
            return life, _report_broken(life, cause)
        case Stage.FORMING | Stage.TRAINING, events.GroupBroke(cause):
            return _leave_broken_group(life, cause)
        case Stage.TRAINING, events.ResultsDiffered():
            return replace(life, stage=Stage.DISPUTING, in_group=False), []
        case Stage.SAVING, events.SaveEnded(succeeded):
            return _after_saving(life, succeeded)
        case Stage.STANDBY, events.DryRunEnded(keeps_up):
            return _report(life, State.READY if keeps_up else State.STANDBY)
        case Stage.FORMING | Stage.TRAINING | Stage.STANDBY, events.CallEnded():
            return replace(life, stage=Stage.SCRIPT), []
        case _, events.CallFailed(error):
            return replace(life, stage=Stage.FAILED, failure=error), []
        case Stage.FAILED, events.ErrorCaught():
            return _return_to_script(life)

        case Stage.SCRIPT, events.ScriptEnded():
            return replace(life, stage=Stage.ENDING), []
        case Stage.ENDING, events.LeftToOthers():
            return _report(replace(life, stage=Stage.FINISHED), State.FINISHED)
    raise AssertionError(f"{type(event).__name__} cannot happen in stage {life.stage.name}")


def _take_desired_state(life: Lifecycle, desired: DesiredState) -> Transition:
    old, new = life.newest, desired.membership
    if new.number < old.number or (new.number == old.number and new.members != old.members):
        return life, []
    life = replace(
        life, desired=desired, tie_break=life.tie_break or desired.tie_break, keeper=desired.keeper or life.keeper
    )
    if life.departure == Departure.REQUESTED and life.worker in new.leaver_ids:
        life = replace(life, departure=Departure.ARRANGED)
    return life, _aborts(life)


def _ask_for_handover(life: Lifecycle) -> Transition:
    if not _is_needed(life):
        return replace(life, stage=Stage.EXITING), [events.EndProcess()]
    if life.departure != Departure.NONE:
        return life, []
    departure = Departure.ARRANGED if life.worker in life.newest.leaver_ids else Departure.REQUESTED
    return replace(life, departure=departure), [events.AskForHandover()]


def _abandon(life: Lifecycle) -> Transition:
    life = replace(life, departure=Departure.ABANDONED)
    return life, _aborts(life)


def _aborts(life: Lifecycle) -> list[Effect]:
    number = life.newest.number if life.must_stop else life.newest.interrupts
    return [events.AbortExchanges(number)] if number else []


def _is_needed(life: Lifecycle) -> bool:
    return life.holds_state and life.stage not in (Stage.FINISHED, Stage.DISPUTING)


def _enter_call(life: Lifecycle, superseded: bool) -> Transition:
    if life.in_group and not _group_is_over(life, superseded):
        return replace(life, stage=Stage.FORMING), []
    is_newcomer = life.reported != State.JOINED and not life.is_standby
    life, effects = _report(life, State.READY) if is_newcomer else (life, [])
    life, more = _next_role(life)
    return life, effects + more


def _group_is_over(life: Lifecycle, superseded: bool) -> bool:
    """Members must stop after the same iteration, so a group of several goes by what its exchange has shown."""
    group = life.membership
    if life.is_interrupted(group.number):
        return True
    return superseded if len(group.members) > 1 else life.newest.number > group.number


def can_form_within_iteration(membership: Membership, broken: Membership) -> bool:
    """Whether a membership's group can take over from a broken one at an exchange, where no state can be copied."""
    # A chief that hands over finishes its iteration as chief, so no other may be chief in the same iteration.
    return set(membership.member_ids) <= set(broken.member_ids) and broken.chief not in membership.leaver_ids


def _regroups_within_iteration(life: Lifecycle) -> bool:
    """Other survivors may have begun the next iteration and cannot go back, so all meet at its first exchange."""
    newest = life.newest
    is_among_several = len(newest.members) > 1 and life.worker in newest.member_ids
    return is_among_several and not life.must_stop and can_form_within_iteration(newest, life.membership)


def _report_broken(life: Lifecycle, cause: str) -> list[Effect]:
    number = life.membership.number
    return [] if life.is_interrupted(number) else [events.ReportBroken(number, cause)]


def _leave_broken_group(life: Lifecycle, cause: str) -> Transition:
    effects = _report_broken(life, cause)
    life, more = _next_role(replace(life, in_group=False, last_stale=life.membership.number))
    return life, effects + more


def _return_to_script(life: Lifecycle) -> Transition:
    """Members that did not raise the error would wait in the next exchange, so a group of several forms again."""
    life, number = replace(life, stage=Stage.SCRIPT, failure=None), life.membership.number
    if not life.in_group or len(life.membership.members) == 1:
        return life, []
    broken = events.ReportBroken(number, "the script's code has raised an error, which ends the call on every worker")
    return replace(life, in_group=False, last_stale=number), [] if life.is_interrupted(number) else [broken]


def _next_role(life: Lifecycle) -> Transition:
    """Leaves its group, if it is in one, and takes the role that the newest membership gives it."""
    newest, last = life.newest, life.membership
    # After an orderly end the chief has the same state, and writes it. Should it be lost, another membership follows.
    chief_saves = life.in_group and last.chief != life.worker and not life.is_interrupted(last.number)
    if life.in_group:
        life = replace(life, in_group=False, last_stale=last.number)

    if life.tie_break:
        return replace(life, stage=Stage.DISPUTING), []
    if life.is_standby:
        return _stand_by(life)
    if life.abandoned:
        return replace(life, stage=Stage.SAVING), []
    if not life.has_new_role:
        return replace(life, stage=Stage.WAITING), []
    if life.worker in newest.member_ids:
        return replace(life, stage=Stage.FORMING, membership=newest), []
    life = replace(life, membership=newest, last_stale=newest.number)
    if newest.members:
        return replace(life, stage=Stage.HANDING_OVER), []
    if life.has_storage and not chief_saves:
        return replace(life, stage=Stage.SAVING), []
    return replace(life, stage=Stage.WAITING), [events.ReportSaved(newest.number)] if life.has_storage else []


def _stand_by(life: Lifecycle) -> Transition:
    if not life.holds_state:
        return replace(life, stage=Stage.STANDBY), []
    life, effects = _report(replace(life, stage=Stage.STANDBY, holds_state=False), State.STANDBY)
    return life, [events.DropState(), *effects]


def _after_saving(life: Lifecycle, succeeded: bool) -> Transition:
    if life.abandoned:
        return replace(life, stage=Stage.EXITING), [events.EndProcess()]
    if not succeeded and not life.has_new_role:
        return life, []  # The operator lets this worker go only once the state is on disk.
    effects: list[Effect] = [events.ReportSaved(life.membership.number)] if succeeded else []
    life, more = _next_role(life)
    return life, effects + more


def _report(life: Lifecycle, state: State) -> Transition:
    return replace(life, reported=state), [events.ReportState(state)]
