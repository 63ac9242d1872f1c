"""Corrects the status of a local job whose `virtualflow run` has gone, and with it the only writer of that status."""

from datetime import UTC, datetime

from virtualflow_api.job import Job
from virtualflow_api.status import Condition, Phase
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import ABANDONED_SECONDS, WorkerProcess

RUNNER_GONE = "RunnerGone"
UNATTENDED = "Unattended"
STOPPED = "Stopped"


def read_as_it_is(folder: JobFolder) -> Job:
    """Returns the stored job, with its status corrected if nobody keeps it up to date. Nothing is written."""
    was_running, job = folder.locks.is_running(), folder.store.read()
    status = job.status
    if was_running or status.finished or status.phase == Phase.SUSPENDED or folder.locks.is_running():
        return job
    alive = {process.record.pid for process in WorkerProcess.adopt_all(folder) if not process.observe().exit}
    status.workers = [worker for worker in status.workers if worker.pid in alive]
    status.other_workers = [worker for worker in status.other_workers if worker.pid in alive]
    status.replicas, status.examples_per_second, status.seconds_left = len(status.workers), None, None
    if alive:
        cure = (
            f"{len(alive)} worker(s) are still alive, and checkpoint and exit after {ABANDONED_SECONDS} s without it. "
            "Run the same command to adopt them."
        )
    else:
        status.phase, status.devices, status.engine = Phase.SUSPENDED, None, None
        cure = "No worker is left. Run the same command to start it again."
    gone = Condition(
        type=RUNNER_GONE,
        status="True",
        reason=UNATTENDED if alive else STOPPED,
        message=f"`virtualflow run` has ended before the job did, and the figures are the last that it saw. {cure}",
        last_transition_time=datetime.fromtimestamp(int(folder.store.path.stat().st_mtime), UTC),
    )
    status.conditions = [*(c for c in status.conditions if c.type not in ("WorkersReady", RUNNER_GONE)), gone]
    return job


def state_of(job: Job) -> str:
    """Returns the job's phase, or Unattended or Stopped if its `virtualflow run` has gone.

    Those two are only for people to read. They are not phases, because programs expect the phases that a cluster has.
    """
    gone = job.status.condition(RUNNER_GONE)
    return gone.reason if gone and gone.reason in (UNATTENDED, STOPPED) else job.status.phase
