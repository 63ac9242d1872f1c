"""The time that a job has run, not counting its time in a queue, and the check of `activeDeadlineSeconds`."""

from datetime import timedelta

from virtualflow_operator.reconcile.failures import Failure
from virtualflow_operator.reconcile.round import Round


def keep_time(round: Round) -> None:
    """A job starts when its first worker is admitted. Its clock stands still while it is back in a queue."""
    status, ledger = round.status, round.ledger
    if round.size == 0:
        status.start_time, ledger.queued_since, ledger.queued_seconds = None, None, 0
    elif _is_queued(round):
        if status.start_time:
            ledger.queued_since = ledger.queued_since or round.timestamp
    elif ledger.queued_since:
        ledger.queued_seconds += int((round.timestamp - ledger.queued_since).total_seconds())
        ledger.queued_since = None
    elif status.start_time is None:
        status.start_time = round.timestamp
        if round.spec.checkpoint is None:
            round.event(
                "NoStorage",
                "The job has no spec.checkpoint, so its files will be lost with its pods, and it starts over if "
                "all its workers are lost.",
                warning=True,
            )


def check(round: Round) -> Failure | None:
    seconds, start, ledger = round.spec.active_deadline_seconds, round.status.start_time, round.ledger
    if not seconds or not start or ledger.queued_since:
        return None
    if round.has_passed(start + timedelta(seconds=seconds + ledger.queued_seconds)):
        return Failure("DeadlineExceeded", f"The job ran for longer than activeDeadlineSeconds ({seconds}).")
    return None


def _is_queued(round: Round) -> bool:
    """Returns whether the job waits for admission. As with a Job, a wait for a node or an image does not count."""
    if workers := round.active:
        return all(worker.gated for worker in workers)
    waits_for_room = round.share is not None and round.share.room == 0
    return bool(round.job.queue or round.ledger.queued_since or waits_for_room)
