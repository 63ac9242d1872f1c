"""The parts of the status that only inform: progress, warnings, the phase, and what holds workers up."""

from virtualflow_api.messages import (
    CATCHING_UP,
    CHECKPOINT_FAILED,
    GPU_UNUSED,
    IDLE_DEVICES,
    NCCL_UNUSED,
    NOT_AUDITED,
    NOT_CONNECTED,
    NVLINK_UNUSED,
    OUTPUT_NOT_STORED,
    PEERS_UNREACHABLE,
    STORAGE_AWAY,
    Progress,
)
from virtualflow_api.status import Grant, Phase, WorkerStatus
from virtualflow_operator.reconcile import history
from virtualflow_operator.reconcile.audits import MISMATCH, WRONG_WORKER
from virtualflow_operator.reconcile.drains import DRAIN_WAITS
from virtualflow_operator.reconcile.gangs import POD_GROUP_SHORT
from virtualflow_operator.reconcile.placement import PASSED_OVER
from virtualflow_operator.reconcile.protocols import PROTOCOL_MISMATCH
from virtualflow_operator.reconcile.results import RESULTS_NOT_KEPT
from virtualflow_operator.reconcile.round import Round, ids, report_of, without
from virtualflow_operator.reconcile.script_errors import in_one_line
from virtualflow_operator.reconcile.speeds import SLOW, speed_of
from virtualflow_operator.reconcile.stalls import NO_PROGRESS
from virtualflow_operator.reconcile.view import Obstacle, Worker

WORKERS_READY = "WorkersReady"
LOSS_NOT_FINITE = "LossNotFinite"
OPERATOR_CONDITIONS = (
    "Complete",
    "Failed",
    "Suspended",
    "StartedOver",
    "WorkerRefused",
    WORKERS_READY,
    PASSED_OVER,
    PROTOCOL_MISMATCH,
    DRAIN_WAITS,
    POD_GROUP_SHORT,
    RESULTS_NOT_KEPT,
    MISMATCH,
    WRONG_WORKER,
    SLOW,
    NO_PROGRESS,
    LOSS_NOT_FINITE,
)
NO_ROOM = "NoRoom"
NO_GRANT = "NoGrant"
REFUSED_GRANTS = ("NeverFits", "NotAllowed", "NoResource", "NoPool")
PASSING_WARNINGS = {
    IDLE_DEVICES: "DevicesInUse",
    GPU_UNUSED: "Resolved",
    NCCL_UNUSED: "Resolved",
    NVLINK_UNUSED: "Resolved",
    NOT_AUDITED: "Audited",
    NOT_CONNECTED: "Connected",
    PEERS_UNREACHABLE: "Connected",
    CATCHING_UP: "CaughtUp",
    OUTPUT_NOT_STORED: "Uploaded",
    STORAGE_AWAY: "Reached",
}
"""The conditions that end when no worker reports them any more, each with the reason that it then gets."""
MAX_CONDITIONS = 30
MAX_MESSAGE = 2000


def record_reports(round: Round) -> None:
    status = round.status
    holders = [report for worker in round.members + round.leavers if (report := worker.contact.report)]
    if trained := [report for report in holders if report.formed]:
        furthest = max(trained, key=lambda report: report.progress.step)
        record_progress(round, furthest.progress)
        history.note_spikes(round, furthest.spikes)
    saved = [report.checkpoint_step for report in holders if report.checkpoint_step is not None]
    # A lower step comes from a member whose own last checkpoint is old, or after the job has gone back to one.
    if saved and (status.checkpoint_step is None or not max(saved) <= status.checkpoint_step <= status.step):
        record_checkpoint(round, max(saved))

    warnings = {warning.reason: warning for worker in round.active for warning in report_of(worker).warnings}
    for reason, warning in warnings.items():
        if reason not in OPERATOR_CONDITIONS and (status.condition(reason) or len(status.conditions) < MAX_CONDITIONS):
            round.warn(reason, reason, warning.message)
    if saved and len(holders) == len(round.members + round.leavers) and CHECKPOINT_FAILED not in warnings:
        round.clear_condition(CHECKPOINT_FAILED, "CheckpointWritten")
    if holders and len(holders) == len(round.members + round.leavers):
        for reason in PASSING_WARNINGS.keys() - warnings:
            round.clear_condition(reason, PASSING_WARNINGS[reason])


def record_checkpoint(round: Round, step: int) -> None:
    if step != round.status.checkpoint_step:
        round.status.checkpoint_step, round.status.checkpoint_time = step, round.timestamp
        history.mark(round, "checkpoint", "", step)


def record_progress(round: Round, progress: Progress) -> None:
    status = round.status
    status.step, status.total_steps, status.metrics = progress.step, progress.total_steps, progress.metrics
    if progress.examples_per_second is not None:
        status.examples_per_second = float(f"{progress.examples_per_second:.1f}")
    round.ledger.furthest_step = max(round.ledger.furthest_step, progress.step)
    if step := progress.non_finite_step:
        message = (
            f"The loss was not finite at step {step}. Checkpoints from before that are kept, and export finds them."
        )
        round.warn(LOSS_NOT_FINITE, LOSS_NOT_FINITE, message)


def record_grant(round: Round, grant: Grant | None) -> None:
    old, round.status.grant = round.status.grant, grant
    if grant is None or grant.reason == "Suspended":
        return
    refused = grant.reason in REFUSED_GRANTS
    if old is None or old.workers != grant.workers or (refused and old.reason != grant.reason):
        round.event("Granted" if grant.workers and not refused else grant.reason, grant.message, warning=refused)


def describe(round: Round) -> None:
    status = round.status
    group = {member.name for member in status.workers}
    standbys, leavers = ids(round.standbys), set(status.membership.leaver_ids)
    status.other_workers = [
        WorkerStatus(
            name=round.name(worker),
            group=worker.group or None,
            devices=report_of(worker).devices,
            speed=speed_of(worker),
            state="Standby" if worker.id in standbys else _activity(round, worker, worker.id in leavers),
            pid=worker.pid,
        )
        for worker in round.workers.values()
        if not worker.exit and round.name(worker) not in group
    ]
    status.phase = _phase(round)
    if status.phase == Phase.SUSPENDED:
        if round.set_condition("Suspended", True, "Suspended", "The job has no workers."):
            round.event("Suspended", f"Suspended at step {status.step}.")
    elif not round.spec.suspend:
        round.clear_condition("Suspended", "Resumed")

    if obstacle := _obstacle(round):
        if round.set_condition(WORKERS_READY, False, obstacle.reason, obstacle.message[-MAX_MESSAGE:]):
            round.event(obstacle.reason, obstacle.message[-MAX_MESSAGE:], warning=True)
    elif wait := _pool_wait(round):
        round.set_condition(WORKERS_READY, False, wait.reason, wait.message)
    elif not _is_retrying(round):
        ready = status.replicas + len(standbys) == round.size > 0 and not round.ledger.change
        reason = "AllJoined" if ready else "Suspended" if round.size == 0 else "Waiting"
        waiting = f", and {len(standbys)} on standby" if standbys else ""
        message = f"{status.replicas} of {round.size} worker(s) in the group{waiting}."
        if round.size == 0:
            message = "The workers are leaving." if round.workers else "The job has no workers."
        round.set_condition(WORKERS_READY, ready, reason, message)


def _phase(round: Round) -> Phase:
    if round.size == 0 and not round.workers and not round.ledger.change:
        return Phase.SUSPENDED if round.spec.suspend else Phase.PENDING
    if round.status.replicas == 0 and round.size:
        return Phase.PENDING
    coming = round.decision.create or any(not w.obstacle for w in without(round.newcomers, round.standbys))
    return Phase.RESIZING if round.ledger.change or coming or not round.size else Phase.RUNNING


def _activity(round: Round, worker: Worker, is_leaver: bool) -> str:
    if is_leaver or round.is_retired(worker):
        return "Leaving"
    if worker.obstacle:
        return worker.obstacle.reason
    return report_of(worker).state.value if worker.address else "Pending"


def _obstacle(round: Round) -> Obstacle | None:
    if round.spec.worker_groups and len(round.members + round.standbys) >= round.size:
        return None  # The job is whole. What waits is for a group that it would prefer.
    if round.refusal:
        return round.refusal
    for worker in round.newcomers:
        if worker.obstacle:
            return Obstacle(worker.obstacle.reason, f"{round.name(worker)}: {worker.obstacle.message}")
        contact = worker.contact
        if not contact.report and contact.silent_seconds > 8 * round.spec.silence_seconds:
            cause = "has not called vf.init() yet" if contact.refused else "cannot be reached by the operator"
            return Obstacle("NoAnswer", f"{round.name(worker)} is running, but {cause}.")
    if round.ledger.not_before and round.status.last_failure and _is_short(round) and not _is_retrying(round):
        return Obstacle("BackOff", f"Waiting before the next worker, because {in_one_line(round.status.last_failure)}")
    return None


def _pool_wait(round: Round) -> Obstacle | None:
    if not round.share or round.spec.suspend:
        return None
    if round.size == 0:
        return Obstacle(NO_GRANT, round.share.grant.message if round.share.grant else "The pool has yet to decide.")
    if round.share.room == 0 and _is_short(round):
        return Obstacle(NO_ROOM, "The next worker starts when a pod that is leaving the pool has gone.")
    return None


def _is_retrying(round: Round) -> bool:
    """Returns whether the status shows a refusal. That is seen only once, but stays until a worker is created."""
    condition = round.status.condition(WORKERS_READY)
    ordinary = ("AllJoined", "Suspended", "Waiting", "BackOff", "NoAnswer", NO_GRANT, NO_ROOM)
    return condition is not None and condition.reason not in ordinary and _is_short(round)


def _is_short(round: Round) -> bool:
    return len(round.staff) < round.size
