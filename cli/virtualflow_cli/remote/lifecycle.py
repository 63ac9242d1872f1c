"""Suspends, resumes and deletes a job on a cluster. Each returns when it has taken effect."""

import time
from collections.abc import Callable

from virtualflow_api.job import GROUP, Job
from virtualflow_cli.output_lines import Line
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.storage_pod import has_only_copy
from virtualflow_cli.remote.updates import StatusUpdates
from virtualflow_cli.remote.workspace import remove_workspace
from virtualflow_cli.suspension import has_taken_effect
from virtualflow_operator.control.storage import storage_under

LOOK_SECONDS = 0.25
SLOW_DELETION_SECONDS = 20
PREPARING_LABEL = f"{GROUP}/preparing"
"""A job has this label while `submit` keeps it suspended, because its template still lacks the code."""

Tell = Callable[[Line], None]


def suspend(reader: JobReader, tell: Tell) -> Job:
    job = reader.read()
    if not (job.spec.checkpoint or job.spec.suspend or job.status.finished) and job.status.start_time:
        raise ClusterError(
            f"The job {reader.name} has no checkpoint location, so it would lose its progress. Scale it to 1 instead, "
            "or delete it and submit it with --checkpoint.",
            0,
        )
    return _set_suspend(reader, job, True, tell)


def resume(reader: JobReader, tell: Tell) -> Job:
    return _set_suspend(reader, reader.read(), False, tell)


def _set_suspend(reader: JobReader, job: Job, suspend: bool, tell: Tell) -> Job:
    """Returns the job once it is as asked, or has ended on the way. `tell` hears what holds it up."""
    if job.status.finished:
        raise ClusterError(f"The job {reader.name} has ended: it is {job.status.phase}.", 0)
    if PREPARING_LABEL in (job.metadata.labels or {}):
        raise ClusterError(
            f"The job {reader.name} has no code yet. The `submit` that prepares it will start it. If that has been "
            "killed, delete the job and submit it again.",
            0,
        )
    updates = StatusUpdates()
    if job.spec.suspend != suspend:
        updates.of(job)  # What has happened before holds nothing up.
    reader.connection.request("PATCH", reader.path, {"metadata": {"uid": reader.uid}, "spec": {"suspend": suspend}})
    for job in reader.follow():
        if job.spec.suspend != suspend:
            raise ClusterError(f"Someone else has {'resumed' if suspend else 'suspended'} the job meanwhile.", 0)
        if has_taken_effect(job):
            break
        for line in updates.of(job):
            if line.warning:
                tell(line)
    return job


def delete(reader: JobReader, force: bool, tell: Tell) -> str:
    """Deletes the job and its pods, and returns a text that says what stays."""
    connection, job = reader.connection, reader.read()
    if not force and has_only_copy(connection, job):
        raise ClusterError(
            f"The job {reader.name} has no checkpoint location, and nobody has fetched its results, which would go "
            f"with it. Fetch them with `virtualflow output vfj/{reader.name} -o DIR` or `virtualflow export`, or add "
            "--force.",
            0,
        )
    # In the foreground, the job stays until its workers have gone, and so have written their last checkpoint.
    options = {"preconditions": {"uid": reader.uid}, "propagationPolicy": "Foreground"}
    connection.request("DELETE", reader.path, options | {"dryRun": ["All"]})  # A job that is to stay needs its code.
    remove_workspace(connection, job, lambda text: tell(Line(None, text, warning=True)))
    connection.request("DELETE", reader.path, options)
    slow = time.monotonic() + SLOW_DELETION_SECONDS
    while _exists(reader):
        if slow and time.monotonic() > slow:
            slow = 0
            tell(Line(None, "Its pods are still stopping. They may be writing a checkpoint, or their node is down."))
        time.sleep(LOOK_SECONDS)
    return f"{reader.name} deleted. {_what_stays(job)}"


def _exists(reader: JobReader) -> bool:
    try:
        reader.read()
    except ClusterError as error:
        if error.code != 404:
            raise
        return False
    return True


def _what_stays(job: Job) -> str:
    if not (checkpoint := job.spec.checkpoint):
        return "It had no checkpoint location, so nothing of it stays."
    folder = storage_under(checkpoint.uri or "", job).folder
    place = f"the folder {folder} of the claim {checkpoint.claim_name}" if checkpoint.claim_name else folder
    return (
        f"Its checkpoints, vf.output_dir() and the logs of crashed workers stay in {place}. A job that is submitted "
        f"with --name {checkpoint.name or job.metadata.name} resumes from them."
    )
