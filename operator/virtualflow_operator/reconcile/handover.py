"""Notices that a membership has taken effect, records the resize, and dismisses the leaving workers."""

from collections import Counter

from virtualflow_api.messages import Formed
from virtualflow_api.status import MAX_RESIZES, Change, Resize, WorkerStatus
from virtualflow_operator.reconcile import history
from virtualflow_operator.reconcile.round import Round, is_finished, report_of, without

MAX_KINDS = 8


def conclude(round: Round) -> None:
    change = round.ledger.change
    if change and round.status.membership.members:
        _conclude_group(round, change)
    elif change:
        _conclude_drain(round, change)


def _conclude_group(round: Round, change: Change) -> None:
    status, membership = round.status, round.status.membership
    # Members that have ended since still count: the last of them may have completed the job.
    members = [round.workers[member] for member in membership.member_ids if member in round.workers]
    formed = {w.id: f for w in members if (f := report_of(w).formed) and f.number == membership.number}
    if len(members) < len(membership.members) or not all(w.id in formed or is_finished(w) for w in members):
        return
    round.ledger.change = None
    _dismiss_leavers(round)
    if len(formed) < len(members):
        return  # The script's last call ended before this group could form.

    if set(map(round.name, members)) - {member.name for member in status.workers}:
        round.clear_condition("WorkerRefused", "WorkerJoined")
    status.replicas = len(members)
    status.workers = [
        WorkerStatus(
            name=round.name(worker),
            virtual_nodes=formed[worker.id].virtual_nodes,
            group=worker.group or None,
            devices=report_of(worker).devices,
            engine=formed[worker.id].engine,
            chief=worker.id == membership.chief or None,
            pid=worker.pid,
        )
        for worker in members
    ]
    status.devices, status.engine = _in_one_line(status.workers), status.workers[0].engine
    history.note_mapping(round, formed[members[0].id].step)
    _record_group(round, change, list(formed.values()))


def _in_one_line(workers: list[WorkerStatus]) -> str | None:
    """Summarizes the workers' devices, because a column of `kubectl get` cannot show a list."""
    kinds = Counter(worker.devices for worker in workers)
    if len(kinds) > 1:
        return "; ".join(f"{count} with {devices or 'unknown'}" for devices, count in kinds.most_common(MAX_KINDS))
    devices = workers[0].devices
    return f"{devices} each" if devices and len(workers) > 1 else devices


def _record_group(round: Round, change: Change, formed: list[Formed]) -> None:
    step = formed[0].step
    pauses = [group.pause_seconds for group in formed if group.pause_seconds is not None]
    # The ledger's furthest step would not do: a group may take steps before the operator hears that it has formed.
    if not pauses and step == 0 and change.furthest_step:
        message = f"Every worker was lost at step {change.furthest_step} with no checkpoint, so it started over."
        round.warn("StartedOver", "NoCheckpoint", message)
    if change.workers == 0 and change.reason != "Resumed":
        round.event("Started", f"Training on {len(formed)} worker(s) from step {step}.")
    else:
        _record_resize(round, change, step, max(pauses, default=(round.now - change.since).total_seconds()))


def _conclude_drain(round: Round, change: Change) -> None:
    """Ends a change to an empty group. With nobody to hand over to, leaving workers go once the state is stored."""
    status, leavers = round.status, round.leavers
    saved = all(report_of(leaver).saved == status.membership.number or is_finished(leaver) for leaver in leavers)
    if saved or (round.size == 0 and round.spec.checkpoint is None):
        _dismiss_leavers(round)
    if not status.membership.leavers:
        status.replicas, status.workers, status.examples_per_second = 0, [], None
        status.devices = status.engine = None
        if round.size == 0:
            round.ledger.change = None
            if change.workers:
                _record_resize(round, change.model_copy(update={"reason": "Suspended"}), status.step, 0)


def _dismiss_leavers(round: Round) -> None:
    for leaver in without(round.leavers, round.standbys):
        round.retire(leaver)
    round.status.membership.leavers = []


def _record_resize(round: Round, change: Change, step: int, pause: float) -> None:
    size = round.status.replicas
    resize = Resize(step=step, from_=change.workers, to=size, reason=change.reason, pause_seconds=float(f"{pause:.3f}"))
    round.status.resizes = [*round.status.resizes, resize][-MAX_RESIZES:]
    message = f"From {change.workers} to {size} worker(s) at step {step} ({change.reason})."
    round.event("Resized", message)
    history.mark(round, "resize", message, step, resize.pause_seconds)
