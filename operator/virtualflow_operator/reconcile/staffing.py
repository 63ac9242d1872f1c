"""Decides how many workers exist, by starting new ones and retiring those that are not needed."""

from collections import Counter
from datetime import timedelta

from virtualflow_api.messages import State
from virtualflow_operator.reconcile import gangs, placement
from virtualflow_operator.reconcile.round import Round, ids, is_finished, is_leaving, report_of, without
from virtualflow_operator.reconcile.view import Placement, Worker

MAX_CRASH_DELAY_SECONDS = 300
MAX_REFUSAL_DELAY_SECONDS = 30
MAX_CREATIONS = 32
"""The most workers that one round creates, so that a large job's start does not delay acting on reports."""


def hold_back(round: Round, at_least: float = 0, at_most: float = MAX_CRASH_DELAY_SECONDS) -> None:
    """Delays the next worker: not at all after the first failure, and then by 1, 2, 4 ... seconds."""
    ledger = round.ledger
    delay = min(at_most, 2 ** min(ledger.backoff_level, 20) // 2)
    ledger.backoff_level += 1
    ledger.not_before = round.now + timedelta(seconds=max(at_least, delay))


def retire_unwanted(round: Round) -> None:
    """Retires workers outside the group. Members leave through a membership."""
    standbys, template = ids(round.standbys), round.spec.template_hash
    for worker in round.newcomers:
        dropped = report_of(worker).state == State.JOINED and worker.id not in standbys
        stale = worker.template != template
        # A worker that has vanished is left alone until its exit code says whether it crashed.
        if not round.vanished(worker) and (dropped or stale or is_leaving(worker)):
            round.retire(worker)
    newcomers = sorted((w for w in round.newcomers if not round.vanished(w)), key=promise)
    veterans = [worker for worker in without(round.staff, round.newcomers) if not is_leaving(worker)]
    gangs.leave_if_short(round, slots := _slots(round))
    kept, _ = placement.match(round, gangs.seated_first(round, veterans + newcomers), slots)
    for worker in without(newcomers, kept):
        round.retire(worker)
    gangs.disband_if_useless(round)


def fill(round: Round) -> None:
    """Creates the workers that the job lacks, unless a backoff holds them back."""
    ledger = round.ledger
    if ledger.template != round.spec.template_hash:
        ledger.template, ledger.backoff_level, ledger.not_before = round.spec.template_hash, 0, None
        ledger.memory_kills, ledger.repeated_error = 0, None
        round.clear_condition("WorkerRefused", "TemplateChanged")
    else:
        _note_refusal(round)
    _end_delay(round)

    staff, slots = round.staff, _slots(round)
    placed = [worker for worker in staff if not worker.unplaced]
    if len(placed) >= _wanted(round) > 0 and all(map(is_finished, placed)):
        # Every script has ended, yet none completed the job: chief-only code is left. Make room for a fresh worker.
        round.retire(placed[-1])
        staff.remove(placed[-1])
        hold_back(round)
        round.decision.wake_in(0)
    reserved = gangs.open_seats(round, slots)
    slots = list((Counter(slots) - Counter(reserved.values())).elements())
    missing = placement.match(round, staff, slots)[1][: round.share.room if round.share else None]
    ledger.next_worker = max(ledger.next_worker, max(round.workers, default=-1) + 1)
    if not ledger.not_before:
        missing = gangs.place(round, missing, reserved, MAX_CREATIONS)
        round.decision.create = dict(enumerate(missing, ledger.next_worker))
        ledger.next_worker += len(missing)


def add_one(round: Round, kind: Placement) -> None:
    """Creates one worker beyond the job's size."""
    _note_refusal(round)
    _end_delay(round)
    if not round.ledger.not_before and not (round.share and round.share.room == 0):
        round.decision.create = {round.ledger.next_worker: kind}
        round.ledger.next_worker += 1


def _note_refusal(round: Round) -> None:
    if round.refusal:
        hold_back(round, at_least=1, at_most=MAX_REFUSAL_DELAY_SECONDS)


def _end_delay(round: Round) -> None:
    if round.ledger.not_before and round.has_passed(round.ledger.not_before):
        round.ledger.not_before = None


def remove_retired(round: Round) -> None:
    for worker in round.workers.values():
        # A retired worker that receives the desired state exits by itself, once its checkpoint is written.
        if round.is_retired(worker) and (worker.exit or not _takes_desired_state(round, worker)):
            round.decision.remove.append(worker.id)


def _takes_desired_state(round: Round, worker: Worker) -> bool:
    return worker.contact.report is not None and worker.contact.silent_seconds <= round.spec.silence_seconds


def _slots(round: Round) -> list[Placement]:
    slots = placement.wanted(round)
    return slots + slots[: _wanted(round) - round.size] + placement.probes(round)


def _wanted(round: Round) -> int:
    # A sole worker that has finished cannot make room for an acting chief, because it holds the final state.
    if round.size == 1 and round.members and all(map(is_finished, round.members)):
        return 2
    return round.size


def promise(worker: Worker) -> tuple[bool, ...]:
    """Returns a key that sorts first the newcomers that will be of use soonest."""
    ready = report_of(worker).state == State.READY
    return (
        is_finished(worker),
        not ready,
        not worker.contact.report,
        not worker.address,
        worker.unplaced,
        bool(worker.obstacle),
    )
