"""Watches for workers that run but get nowhere, says where they are, and in the end fails the job."""

from virtualflow_operator.reconcile.failures import Failure
from virtualflow_operator.reconcile.round import Round, also_in, is_finished, report_of
from virtualflow_operator.reconcile.view import Worker

NO_PROGRESS = "NoProgress"
WARN_SECONDS = 300
MAX_NAMED = 4


def watch(round: Round) -> Failure | None:
    """Returns a failure if the job must end. A wait for pods has no deadline, and `WorkersReady` explains it."""
    holders = [worker for worker in round.members + round.leavers if not is_finished(worker)]
    workers = holders or [w for w in round.newcomers if w.contact.report and not is_finished(w)]
    idle = min((_idle_seconds(round, worker) for worker in workers), default=0)
    deadline = round.spec.progress_deadline_seconds
    blocked = [worker for worker in round.active if worker.contact.busy_seconds > round.spec.silence_seconds]
    if idle > deadline:
        message = f"No progress for more than progressDeadlineSeconds ({deadline}). {_describe(round, workers)}"
        return Failure("ProgressDeadlineExceeded", message)
    if idle > (seconds := min(WARN_SECONDS, deadline // 2)):
        _warn_once(round, "WorkersIdle", f"No progress for over {seconds} s. {_describe(round, workers)}")
    elif busy := also_in(blocked, workers):
        _warn_once(round, "WorkerBusy", _describe(round, busy))
    else:
        round.clear_condition(NO_PROGRESS, "Progressing")
    return None


def _idle_seconds(round: Round, worker: Worker) -> float:
    report = report_of(worker)
    is_current = report.seen == round.status.membership.number
    return (report.idle_seconds if is_current else 0) + worker.contact.busy_seconds


def _describe(round: Round, workers: list[Worker]) -> str:
    def activity(worker: Worker) -> str:
        if worker.contact.busy_seconds:
            return "is alive, but too busy to answer: a long call into C holds Python's lock"
        return report_of(worker).activity or "does not say what it is doing"

    # Those that only wait come last, since the cause is with the others.
    first = sorted(workers, key=lambda worker: (not worker.contact.busy_seconds, report_of(worker).waiting_seconds > 0))
    return " ".join(f"{round.name(worker)} {activity(worker)}." for worker in first[:MAX_NAMED])


def _warn_once(round: Round, reason: str, message: str) -> None:
    """Keeps the first message, because a script's line may change with every report, and each change is a write."""
    old = round.status.condition(NO_PROGRESS)
    if not old or (old.status, old.reason) != ("True", reason):
        round.warn(NO_PROGRESS, reason, message)
