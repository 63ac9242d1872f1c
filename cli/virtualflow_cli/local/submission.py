"""Puts a job into its folder, either as a new job or as the next run of the one that is there."""

import os
import uuid
from datetime import UTC, datetime, timedelta

from virtualflow_api.job import CheckpointSpec, Job, trainer_container
from virtualflow_api.messages import Membership
from virtualflow_api.status import JobStatus, Ledger
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.earlier_jobs import set_aside
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_spec import revised
from virtualflow_cli.local.launch import launch_settings, require_program
from virtualflow_cli.local.processes import WorkerProcess
from virtualflow_operator.reconcile.decision import Event

MAX_NAME = 253


def localize(job: Job, folder: JobFolder) -> None:
    """Makes a job fit for this machine, or says why it is not."""
    _check_name("name", job.metadata.name)
    _check_name("namespace", job.metadata.namespace)
    checkpoint = job.spec.checkpoint or CheckpointSpec(uri=str(folder.path))
    if "\0" in (checkpoint.uri or ""):
        raise UserError("checkpoint.uri has a NUL character, which no path can hold. Remove it.")
    checkpoint = checkpoint.model_copy(update={"uri": checkpoint.uri or str(folder.path), "claim_name": None})
    job.spec = revised(job.spec, checkpoint=checkpoint.model_dump(), suspend=False)

    container = trainer_container(job.spec.template)
    if not container.get("command"):
        raise UserError("The trainer container has no command, and a local run uses no image. Add `command`.")
    if (directory := container.get("workingDir")) and not os.path.isdir(directory):
        raise UserError(f"workingDir {directory} does not exist on this machine. Create it, or remove the field.")
    (program, *_), environment = launch_settings(container)
    require_program(program, directory, environment)


def _check_name(field: str, name: str) -> None:
    """Refuses only a name that would lead out of a path or a URL, or break a line. A cluster is stricter."""
    astray = name and ({"", ".", ".."} & set(name.split("/")) or "::" in name)
    if astray or not name.isprintable() or len(name) > MAX_NAME:
        raise UserError(
            f"metadata.{field} is {name[:80]!r}, which cannot name a folder for the job's files. "
            f"Use up to {MAX_NAME} letters, digits and hyphens."
        )


def submit(job: Job, folder: JobFolder) -> Event | None:
    """Stores the job. Returns an event if its owner should know what became of the job that was there before."""
    event = None
    with folder.locks.editing():
        old = folder.store.read() if folder.store.path.exists() else None
        never = never_resumes(job)
        if old and not (never and _is_given_up(old, job)):
            _carry_on(job, old, folder)
            folder.store.reserve_space(job)
            if never:
                message = "The job here was interrupted, so it resumes despite resume: Never, unless its script or "
                event = Event("Resuming", message + "data have changed. To start afresh anyway, use another --dir.")
        else:
            folder.store.reserve_space(job)  # This meets a full disk before anything is moved.
            if never and (old or folder.has_checkpoint()):
                _remove_workers(folder)
                event = Event("StartingAfresh", f"The earlier job's files are now in {set_aside(folder, old)}.")
            _identify(job, old)
        folder.store.write(job)
    return event


def never_resumes(job: Job) -> bool:
    return job.spec.checkpoint is not None and job.spec.checkpoint.resume == "Never"


def _is_given_up(old: Job, job: Job) -> bool:
    """Returns whether `resume: Never` starts afresh. Only the command that started an interrupted job resumes it."""
    batches = [(each.spec.virtual_nodes, each.spec.global_batch_size) for each in (old, job)]
    return old.status.finished or not never_resumes(old) or batches[0] != batches[1]


def _identify(job: Job, old: Job | None) -> None:
    """Gives a new job the uid, creation time and generation that an API server would."""
    created = datetime.now(UTC).replace(microsecond=0)
    if old and old.metadata.creation_timestamp:  # Under a `uri`, jobs' folders must sort by age.
        created = max(created, old.metadata.creation_timestamp + timedelta(seconds=1))
    job.metadata.uid, job.metadata.creation_timestamp = str(uuid.uuid4()), created
    if old:
        job.metadata.generation = old.metadata.generation + 1


def _remove_workers(folder: JobFolder) -> None:
    for process in WorkerProcess.adopt_all(folder):
        process.remove()


def _carry_on(job: Job, old: Job, folder: JobFolder) -> None:
    """Makes `job` the next run of `old`, with its identity and as much of its status as still holds."""
    for name, field in (("virtualNodes", "virtual_nodes"), ("globalBatchSize", "global_batch_size")):
        if (now := getattr(job.spec, field)) != (before := getattr(old.spec, field)):
            raise UserError(
                f"The job in {folder.path} has {name} {before or 'unset'}, which cannot change to {now or 'unset'}. "
                "Use the same value, or another --dir."
            )
    job.metadata, job.status = old.metadata, old.status
    job.metadata.generation += 1
    if old.status.finished or old.spec.suspend:
        _remove_workers(folder)
        ledger = old.status.ledger
        job.status = JobStatus(
            step=old.status.step,
            checkpoint_step=old.status.checkpoint_step,
            checkpoint_time=old.status.checkpoint_time,
            resizes=old.status.resizes,
            history=old.status.history,
            membership=Membership(number=old.status.membership.number + 1),
            wrong_workers=old.status.wrong_workers,
            ledger=Ledger(
                next_worker=ledger.next_worker,
                furthest_step=ledger.furthest_step,
                spike_step=ledger.spike_step,
                audit=ledger.audit and ledger.audit.model_copy(update={"repeats": 0}),
            ),
        )
    if _location(job) != _location(old):
        job.status.checkpoint_step = job.status.checkpoint_time = None


def _location(job: Job) -> tuple[str | None, str | None] | None:
    return (job.spec.checkpoint.uri, job.spec.checkpoint.name) if job.spec.checkpoint else None
