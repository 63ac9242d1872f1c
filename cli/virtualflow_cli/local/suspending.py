"""Suspends and resumes a local job from another terminal.

`python -m virtualflow_cli.local.suspending DIR` runs a stored job in place of a `virtualflow run` that has ended.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import LOOK_SECONDS, follow_folder
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.submission import localize
from virtualflow_cli.local.unattended import read_as_it_is
from virtualflow_cli.output_lines import say
from virtualflow_cli.suspension import has_taken_effect


def suspend(folder: JobFolder) -> Job:
    """Returns the job once it has no workers, or has ended on the way."""
    _require_unfinished(folder)
    if folder.locks.is_running():
        folder.store.patch(suspend=True)
    for job in follow_folder(folder):
        if job.spec.suspend and has_taken_effect(job):
            break
    if not job.status.finished and job.status.phase != Phase.SUSPENDED:
        raise UserError(
            f"The job in {folder.path} cannot be suspended, because its `virtualflow run` has ended. Its workers "
            "write a checkpoint and exit by themselves within a minute."
        )
    job.spec.suspend = True  # A job that has lost its `run` and its workers is as good as suspended.
    return job


def resume(folder: JobFolder) -> Job:
    """Returns the job once it trains, or has ended on the way."""
    _require_unfinished(folder)
    if not folder.locks.is_running():
        _run_in_background(folder)
    elif folder.store.read().spec.suspend:
        folder.store.patch(suspend=False)
    for job in follow_folder(folder):
        if job.status.finished or (not job.spec.suspend and has_taken_effect(job) and folder.locks.is_running()):
            return job
    raise UserError(f"The job's `virtualflow run` has ended before the job resumed. See {folder.logs / 'events.log'}.")


def _require_unfinished(folder: JobFolder) -> None:
    if (status := read_as_it_is(folder).status).finished:
        raise UserError(f"The job in {folder.path} has ended: it is {status.phase}.")


def _run_in_background(folder: JobFolder) -> None:
    """Starts the job where it was last started, and returns once it is stored as running."""
    job, errors = folder.store.read(), folder.logs / "run.log"
    with contextlib.chdir(folder.started_in() or "."):
        localize(job, folder)  # This refuses a job that cannot run here, while its user can still be told.
        with errors.open("wb") as log:
            command = [sys.executable, "-P", "-m", __name__, str(folder.path)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
    while folder.store.read().metadata.generation == job.metadata.generation:
        if process.poll() is not None:
            raise UserError(f"The job did not start. {errors} says why.")
        time.sleep(LOOK_SECONDS / 10)
    say(
        f"Its `virtualflow run` had ended, so the job now runs in the background, under process {process.pid} and "
        "with this shell's environment. `virtualflow logs --follow` shows its output."
    )


if __name__ == "__main__":
    from virtualflow_cli.local import controller

    stored = JobFolder(Path(sys.argv[1]))
    controller.run(stored.store.read(), stored, echo=False)
