"""A life is a list of rows: an event, the stage that it leads to, and its effects."""

import contextlib
import re
from typing import get_args

import pytest

from tests.harness.manual import block
from tests.trainer.core.protocol.builders import desired
from virtualflow.core.protocol.events import (
    AbortExchanges,
    AskForHandover,
    CallEnded,
    CallFailed,
    CallPrepared,
    DesiredStateArrived,
    DropState,
    DryRunEnded,
    EndProcess,
    ErrorCaught,
    ExchangeFailed,
    FellBehind,
    GroupBroke,
    GroupFormed,
    HandoverOverdue,
    Idle,
    IterationEnded,
    LeftToOthers,
    OperatorLost,
    ReportBroken,
    ReportSaved,
    ReportState,
    ResultsDiffered,
    SaveEnded,
    ScriptEnded,
    StateAcquired,
    StateUnusable,
    Terminated,
    WorkerEvent,
)
from virtualflow.core.protocol.lifecycle import Lifecycle, Stage, advance
from virtualflow_api.audit import TieBreak
from virtualflow_api.messages import Formed, State

ME, OTHER, THIRD = 1, 2, 3
FORMED = Formed(number=1, step=0, virtual_nodes=2)


def ordered(*arguments, **keywords):
    return DesiredStateArrived(desired(*arguments, **keywords))


def live(rows, has_storage=True):
    life = Lifecycle(ME, has_storage)
    for index, (event, stage, *effects) in enumerate(rows):
        life, happened = advance(life, event)
        assert (life.stage, happened) == (stage, effects), f"row {index}: {event}"
    return life


def table(**lives):
    return pytest.mark.parametrize("rows", lives.values(), ids=lives)


READY = [(CallPrepared(), Stage.WAITING, ReportState(State.READY))]
FORMS = [(StateAcquired(), Stage.FORMING), (GroupFormed(FORMED), Stage.TRAINING, ReportState(State.JOINED, FORMED))]


def joins(*members):
    return [*READY, (ordered(1, members), Stage.WAITING), (Idle(), Stage.FORMING), *FORMS]


ALONE, CHIEF, MEMBER = joins(ME), joins(ME, OTHER), joins(OTHER, ME)
SAVING = [*ALONE, (ordered(2, leavers=[ME]), Stage.TRAINING), (IterationEnded(), Stage.SAVING)]
STANDBY = [
    *MEMBER,
    (ordered(2, [OTHER], leavers=[ME], standbys=[ME]), Stage.TRAINING),
    (IterationEnded(superseded=True), Stage.HANDING_OVER),
    (Idle(), Stage.WAITING),
    (ordered(2, [OTHER], standbys=[ME]), Stage.WAITING),
    (Idle(), Stage.STANDBY, DropState(), ReportState(State.STANDBY)),
]
ENDING = [*MEMBER, (CallEnded(), Stage.SCRIPT), (ScriptEnded(), Stage.ENDING)]
FINISHED = [*ENDING, (LeftToOthers(), Stage.FINISHED, ReportState(State.FINISHED))]
LEAVING = [*MEMBER, (Terminated(), Stage.TRAINING, AskForHandover())]


@table(
    waits_until_it_is_named=[
        *READY,
        (ordered(1, [OTHER]), Stage.WAITING),
        (Idle(), Stage.WAITING),
        (ordered(2, [OTHER, ME]), Stage.WAITING),
        (Idle(), Stage.FORMING),
        *FORMS,
    ],
    named_early_does_not_wait=[
        (ordered(1, [ME]), Stage.SCRIPT),
        (CallPrepared(), Stage.FORMING, ReportState(State.READY)),
    ],
    overtaken_by_the_job_is_ready_in_the_next_call=[
        *READY,
        (ordered(1, [OTHER, ME]), Stage.WAITING),
        (Idle(), Stage.FORMING),
        (CallEnded(), Stage.SCRIPT),
        (CallPrepared(), Stage.FORMING, ReportState(State.READY)),
    ],
    exits_when_dismissed=[*READY, (ordered(1, [OTHER], dismissed=[ME]), Stage.EXITING, EndProcess())],
)
def test_a_newcomer(rows):
    live(rows)


@table(
    keeps_its_group_from_call_to_call=[
        *MEMBER,
        (IterationEnded(), Stage.TRAINING),
        (CallEnded(), Stage.SCRIPT),
        (CallPrepared(), Stage.FORMING),
        (StateAcquired(), Stage.FORMING),
        (GroupFormed(), Stage.TRAINING),
    ],
    reports_a_broken_group_and_waits_for_the_next=[
        *MEMBER,
        (GroupBroke("reset"), Stage.WAITING, ReportBroken(1, "reset")),
        (Idle(), Stage.WAITING),
        (ordered(2, [ME], interrupts=1), Stage.WAITING, AbortExchanges(1)),
        (Idle(), Stage.FORMING),
    ],
    does_not_report_a_group_that_the_operator_interrupted=[
        *MEMBER,
        (ordered(2, [ME], interrupts=1), Stage.TRAINING, AbortExchanges(1)),
        (GroupBroke("aborted"), Stage.FORMING),
    ],
    stays_when_another_is_dismissed=[*MEMBER, (ordered(1, [OTHER, ME], dismissed=[THIRD]), Stage.TRAINING)],
)
def test_a_member(rows):
    live(rows)


@pytest.mark.parametrize("between_calls", [False, True])
@pytest.mark.parametrize(
    ("rows", "newer", "superseded", "stops"),
    [
        (ALONE, None, False, False),
        (ALONE, desired(2, [ME, THIRD]), False, True),
        (MEMBER, desired(2, [OTHER, ME, THIRD]), False, False),
        (MEMBER, desired(2, [OTHER, ME, THIRD]), True, True),
        (MEMBER, desired(2, [ME], interrupts=1), False, True),
    ],
    ids=["alone", "alone, ordered", "ordered", "all ordered", "interrupted"],
)
def test_members_of_a_group_of_several_stop_only_when_the_exchange_says_so(
    rows, newer, superseded, stops, between_calls
):
    life = live(rows)
    if newer:
        life, _ = advance(life, DesiredStateArrived(newer))
    for event in [CallEnded(), CallPrepared(superseded)] if between_calls else [IterationEnded(superseded)]:
        life, _ = advance(life, event)

    assert (life.in_group, life.membership.number) == ((False, 2) if stops else (True, 1))
    assert life.stage == (Stage.FORMING if stops or between_calls else Stage.TRAINING)


@pytest.mark.parametrize(
    ("sent", "accepted"),
    [
        (desired(6, [OTHER]), True),
        (desired(5, [OTHER, ME], acting_chief=THIRD), True),
        (desired(5, [OTHER]), False),
        (desired(5, [ME, OTHER]), False),
        (desired(4, [OTHER], interrupts=3, dismissed=[ME]), False),
    ],
    ids=["higher", "same members", "other members", "other order", "lower"],
)
def test_only_a_higher_number_changes_the_members(sent, accepted):
    first = desired(5, [OTHER, ME])
    life = live([(DesiredStateArrived(first), Stage.SCRIPT), (DesiredStateArrived(sent), Stage.SCRIPT)])

    assert life.desired == (sent if accepted else first)


@table(
    offers_its_state_to_each_group_until_it_is_dismissed=[
        *MEMBER,
        (ordered(2, [OTHER], leavers=[ME]), Stage.TRAINING),
        (IterationEnded(superseded=True), Stage.HANDING_OVER),
        (Idle(), Stage.WAITING),
        (ordered(3, [THIRD], leavers=[ME], interrupts=2), Stage.WAITING, AbortExchanges(2)),
        (Idle(), Stage.HANDING_OVER),
        (Idle(), Stage.WAITING),
        (ordered(3, [THIRD], interrupts=2, dismissed=[ME]), Stage.EXITING, AbortExchanges(2), EndProcess()),
    ],
    saves_if_there_are_no_members=[*SAVING, (SaveEnded(True), Stage.WAITING, ReportSaved(2))],
    saves_if_it_was_chief=[
        *CHIEF,
        (ordered(2, leavers=[ME, OTHER]), Stage.TRAINING),
        (IterationEnded(superseded=True), Stage.SAVING),
    ],
    leaves_saving_to_the_chief_unless_that_is_lost=[
        *MEMBER,
        (ordered(2, leavers=[OTHER, ME]), Stage.TRAINING),
        (IterationEnded(superseded=True), Stage.WAITING, ReportSaved(2)),
        (ordered(3, leavers=[ME]), Stage.WAITING),
        (Idle(), Stage.SAVING),
    ],
    saves_after_an_interruption_since_it_may_be_ahead_of_the_chief=[
        *MEMBER,
        (ordered(2, leavers=[OTHER, ME], interrupts=1), Stage.TRAINING, AbortExchanges(1)),
        (IterationEnded(), Stage.SAVING),
    ],
)
def test_a_leaver(rows):
    live(rows)


def test_a_leaver_without_storage_keeps_the_state_and_reports_no_save():
    life = live(
        [*ALONE, (ordered(2, leavers=[ME]), Stage.TRAINING), (IterationEnded(), Stage.WAITING)], has_storage=False
    )

    assert life.holds_state and life.hands_over_to(2)


@table(
    is_tried_again_and_reported_only_once_it_succeeds=[
        *SAVING,
        (SaveEnded(False), Stage.SAVING),
        (SaveEnded(False), Stage.SAVING),
        (SaveEnded(True), Stage.WAITING, ReportSaved(2)),
    ],
    is_given_up_for_a_new_group=[*SAVING, (ordered(3, [ME]), Stage.SAVING), (SaveEnded(False), Stage.FORMING)],
    is_given_up_without_an_operator=[
        *SAVING,
        (OperatorLost(), Stage.SAVING, AbortExchanges(2)),
        (SaveEnded(False), Stage.EXITING, EndProcess()),
    ],
)
def test_a_failed_save(rows):
    live(rows)


@table(
    is_ready_while_its_trials_keep_up=[
        *STANDBY,
        (DryRunEnded(keeps_up=True), Stage.STANDBY, ReportState(State.READY)),
        (DryRunEnded(keeps_up=False), Stage.STANDBY, ReportState(State.STANDBY)),
    ],
    follows_the_job_into_the_next_call=[*STANDBY, (CallEnded(), Stage.SCRIPT), (CallPrepared(), Stage.STANDBY)],
    joins_again=[*STANDBY, (ordered(3, [OTHER, ME]), Stage.STANDBY), (Idle(), Stage.FORMING), *FORMS],
)
def test_a_standby(rows):
    live(rows)


@table(
    stays_until_it_is_dismissed=[
        *FINISHED,
        (ordered(2, [OTHER, ME, THIRD]), Stage.FINISHED),
        (ordered(3, [THIRD], dismissed=[ME]), Stage.EXITING, EndProcess()),
    ],
    exits_without_an_operator=[*FINISHED, (OperatorLost(), Stage.EXITING, AbortExchanges(1), EndProcess())],
)
def test_a_finished_worker(rows):
    live(rows)


@table(
    ends_a_newcomer_at_once=[*READY, (Terminated(), Stage.EXITING, EndProcess())],
    ends_a_standby_at_once=[*STANDBY, (Terminated(), Stage.EXITING, EndProcess())],
    ends_a_finished_worker_at_once=[*FINISHED, (Terminated(), Stage.EXITING, EndProcess())],
    lets_a_worker_store_its_files=[*ENDING, (Terminated(), Stage.ENDING, AskForHandover())],
    asks_for_one_handover_and_trains_on=[*LEAVING, (Terminated(), Stage.TRAINING), (IterationEnded(), Stage.TRAINING)],
    with_an_operator_makes_a_leaver=[
        *LEAVING,
        (ordered(2, [OTHER], leavers=[ME]), Stage.TRAINING),
        (HandoverOverdue(), Stage.TRAINING),
        (IterationEnded(superseded=True), Stage.HANDING_OVER),
        (ordered(2, [OTHER], dismissed=[ME]), Stage.EXITING, EndProcess()),
    ],
    does_not_hurry_a_leaver=[
        *SAVING,
        (Terminated(), Stage.SAVING, AskForHandover()),
        (HandoverOverdue(), Stage.SAVING),
    ],
    without_an_operator_saves_and_exits=[
        *LEAVING,
        (HandoverOverdue(), Stage.TRAINING, AbortExchanges(1)),
        (GroupBroke("aborted"), Stage.SAVING),
        (SaveEnded(True), Stage.EXITING, EndProcess()),
    ],
)
def test_sigterm(rows):
    live(rows)


def test_a_call_that_raises_is_remembered_and_no_desired_state_bring_the_worker_back():
    error = ZeroDivisionError()
    life = live([*MEMBER, (CallFailed(error), Stage.FAILED), (ordered(2, [ME]), Stage.FAILED)])

    assert life.failure is error


CAUGHT = "the script's code has raised an error, which ends the call on every worker"
RAISED = CallFailed(OSError()), Stage.FAILED


@table(
    alone=[*ALONE, RAISED, (ErrorCaught(), Stage.SCRIPT), (CallPrepared(), Stage.FORMING)],
    member=[*MEMBER, RAISED, (ErrorCaught(), Stage.SCRIPT, ReportBroken(1, CAUGHT)), (CallPrepared(), Stage.WAITING)],
    after_another=[
        *MEMBER,
        RAISED,
        (ordered(2, [OTHER, ME], interrupts=1), Stage.FAILED, AbortExchanges(1)),
        (ErrorCaught(), Stage.SCRIPT),
        (CallPrepared(), Stage.FORMING),
    ],
)
def test_a_script_that_catches_a_callbacks_error_goes_on(rows):
    assert live(rows).failure is None


def test_an_exiting_worker_ignores_everything():
    late = [ordered(1, [ME]), Idle(), IterationEnded(), Terminated(), OperatorLost(), CallFailed(OSError())]
    live([*READY, (Terminated(), Stage.EXITING, EndProcess()), *((event, Stage.EXITING) for event in late)])


@pytest.mark.parametrize(
    ("rows", "event", "message"),
    [
        ([], IterationEnded(), "IterationEnded cannot happen in stage SCRIPT"),
        (READY, GroupFormed(), "GroupFormed cannot happen in stage WAITING"),
        (MEMBER, CallPrepared(), "CallPrepared cannot happen in stage TRAINING"),
        (MEMBER, ScriptEnded(), "ScriptEnded cannot happen in stage TRAINING"),
        (SAVING, Idle(), "Idle cannot happen in stage SAVING"),
        (STANDBY, StateAcquired(), "StateAcquired cannot happen in stage STANDBY"),
        (FINISHED, CallPrepared(), "CallPrepared cannot happen in stage FINISHED"),
    ],
)
def test_an_impossible_event_raises(rows, event, message):
    life = live(rows)
    with pytest.raises(AssertionError, match=message):
        advance(life, event)


@pytest.mark.parametrize(
    ("roles", "superseded", "stage"),
    [
        ({"members": [OTHER, ME]}, False, Stage.TRAINING),
        ({"members": [OTHER, ME]}, True, Stage.FORMING),
        ({"members": [ME]}, False, Stage.FORMING),
        ({"members": [OTHER, ME, 4]}, False, Stage.FORMING),
        ({"members": [THIRD, ME], "leavers": [OTHER]}, False, Stage.FORMING),
        ({"members": [OTHER, THIRD], "leavers": [ME]}, False, Stage.HANDING_OVER),
    ],
)
def test_an_own_loop_goes_on_to_its_next_exchange_only_if_the_survivors_can_regroup_there(roles, superseded, stage):
    life = Lifecycle(ME, has_storage=True)
    for event in ordered(1, members=[OTHER, ME, THIRD]), CallPrepared(), StateAcquired(), GroupFormed():
        life, _ = advance(life, event)
    assert advance(life, ExchangeFailed("lost")) == (life, [ReportBroken(1, "lost")])
    life, _ = advance(life, ordered(2, interrupts=1, **roles))

    assert advance(life, IterationEnded(superseded, can_redo=True))[0].stage == stage
    assert advance(life, IterationEnded(superseded))[0].stage != Stage.TRAINING


def reachable_transitions():
    """Tries every event in every state that a worker reaches through two memberships."""
    roles = [
        {"members": [OTHER]},
        {"members": [OTHER, ME]},
        {"members": [ME]},
        {"members": [OTHER], "leavers": [ME]},
        {"leavers": [ME]},
        {"members": [OTHER], "standbys": [ME]},
        {"members": [OTHER], "dismissed": [ME]},
    ]
    events = [
        *(ordered(number, interrupts=up_to, **role) for number, up_to in [(1, 0), (2, 0), (2, 1)] for role in roles),
        *(kind(flag) for kind in (CallPrepared, IterationEnded, SaveEnded, DryRunEnded) for flag in (False, True)),
        *(kind() for kind in (Terminated, HandoverOverdue, OperatorLost, Idle, StateAcquired, GroupFormed)),
        *(GroupBroke(), CallEnded(), CallFailed(OSError()), ScriptEnded(), LeftToOthers(), FellBehind()),
        *(ResultsDiffered(), ErrorCaught(), StateUnusable(), ExchangeFailed()),
        DesiredStateArrived(
            desired(2, members=[OTHER, ME]).model_copy(update={"tie_break": TieBreak(source=OTHER, members=[ME])})
        ),
    ]
    assert set(map(type, events)) == set(get_args(WorkerEvent))

    transitions, seen, unexplored = set(), set(), [Lifecycle(ME, has_storage=True)]
    while unexplored:
        life = unexplored.pop()
        for event in events:
            with contextlib.suppress(AssertionError):
                after, _ = advance(life, event)
                transitions.add((life.stage.name, after.stage.name))
                # Desired states and memberships have no hash, but they are always the same few objects.
                key = tuple(
                    (vars(after) | {n: id(getattr(after, n)) for n in ("desired", "membership", "tie_break")}).values()
                )
                if key not in seen:
                    seen.add(key)
                    unexplored.append(after)
    return {(before, after) for before, after in transitions if before != after}


def drawn_transitions():
    arrows = re.findall(r"(\w+) --> (\w+)", block("docs/internals/worker.md", "stateDiagram-v2"))
    sources = {
        "any_stage": [stage.name for stage in Stage if stage != Stage.EXITING],
        "next_role": [before for before, after in arrows if after == "next_role"],
    }
    pairs = ((source, after) for before, after in arrows for source in sources.get(before, [before]))
    return {(before, after) for before, after in pairs if after not in (before, "next_role")}


def test_the_manual_draws_exactly_the_transitions_that_can_happen():
    assert drawn_transitions() == reachable_transitions()
