"""The reconcile, which applies each policy in turn and reads from top to bottom."""

from datetime import datetime, timedelta

from virtualflow_api.job import JOB_LABEL, Job
from virtualflow_api.messages import CATCHING_UP, CHECKPOINT_FAILED, OUTPUT_NOT_STORED, PEERS_UNREACHABLE, STORAGE_AWAY
from virtualflow_api.status import MAX_OUTPUTS, Phase
from virtualflow_operator.reconcile import (
    audits,
    deadline,
    drains,
    failures,
    gangs,
    handover,
    history,
    membership,
    placement,
    protocols,
    results,
    speeds,
    staffing,
    stalls,
    summary,
    timings,
)
from virtualflow_operator.reconcile.decision import Decision
from virtualflow_operator.reconcile.round import Round
from virtualflow_operator.reconcile.view import View


def reconcile(job: Job, granted: int, view: View, now: datetime) -> Decision:
    """Decides how to bring a job to `granted` workers. Its only memory is the job's status."""
    round = Round(job, granted, view, now)
    round.status.observed_generation = job.metadata.generation
    round.status.selector = f"{JOB_LABEL}={job.metadata.name}"
    if job.status.finished:
        return _clean_up(round)
    completed = failures.completion(round)
    if not completed and protocols.leave_alone(round):
        return round.decision

    deadline.keep_time(round)
    summary.record_reports(round)
    if round.share:
        summary.record_grant(round, round.share.grant)
        timings.record(round)
    handover.conclude(round)
    speeds.record(round)
    dispute = audits.watch(round)
    if not dispute and (outcome := completed):
        history.note_spikes(round, outcome.spikes)
        if outcome.progress:
            summary.record_progress(round, outcome.progress)
            round.status.digest = outcome.progress.digest
            if round.spec.checkpoint and outcome.progress.step:
                summary.record_checkpoint(round, outcome.progress.step)
        round.clear_condition(OUTPUT_NOT_STORED, "Uploaded")
        round.clear_condition(CHECKPOINT_FAILED, "CheckpointWritten")
        calls = "vf.fit, vf.train and vf.epochs"
        hint = "" if round.status.step else f" Only those of {calls} count, and only they are elastic."
        return _end(round, Phase.SUCCEEDED, "Completed", f"The script ended after {round.status.step} steps.{hint}")
    failure = failures.account(round) or deadline.check(round)
    if failure := failure or (audits.settle(round, dispute) if dispute else stalls.watch(round)):
        return _end(round, Phase.FAILED, failure.reason, failure.message)

    if not (dispute or results.hand_over(round)):
        placement.watch_groups(round)
        drains.guard(round)
        staffing.retire_unwanted(round)
        membership.revise(round)
        staffing.fill(round)
    staffing.remove_retired(round)
    drains.mark_holders(round)
    summary.describe(round)
    history.record(round)
    return round.decision


def _end(round: Round, phase: Phase, reason: str, message: str) -> Decision:
    failed = phase == Phase.FAILED
    round.status.phase = phase
    round.status.completion_time = round.timestamp
    round.status.other_workers, round.status.grant, round.status.seconds_left = [], None, None
    passing = (
        summary.WORKERS_READY,
        placement.PASSED_OVER,
        protocols.PROTOCOL_MISMATCH,
        drains.DRAIN_WAITS,
        gangs.POD_GROUP_SHORT,
        results.RESULTS_NOT_KEPT,
        speeds.SLOW,
        stalls.NO_PROGRESS,
        CATCHING_UP,
        PEERS_UNREACHABLE,
        STORAGE_AWAY,
    )
    round.status.conditions = [c for c in round.status.conditions if c.type not in passing]
    round.set_condition("Failed" if failed else "Complete", True, reason, message)
    round.event(reason, message, warning=failed)
    history.record(round)
    round.ledger.guarded = False
    decision, chief = _clean_up(round), round.status.membership.chief
    going = sorted(set(decision.remove) - set(decision.keep_output), key=lambda worker: (worker != chief, worker))
    room = MAX_OUTPUTS - len(round.status.last_outputs or []) - len(decision.keep_output)
    decision.keep_output += going[: max(room, chief in going)]  # Only the chief's may displace that of a crash.
    return decision


def _clean_up(round: Round) -> Decision:
    # A worker that has ended holds nothing, and is kept for its log.
    round.decision.remove = [worker.id for worker in round.workers.values() if not worker.exit or worker.lingering]
    seconds, end = round.spec.ttl_seconds_after_finished, round.status.completion_time
    if seconds is not None and end:
        round.decision.delete_job = round.has_passed(end + timedelta(seconds=seconds))
    return round.decision
