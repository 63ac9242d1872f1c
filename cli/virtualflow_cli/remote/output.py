"""Copies `vf.output_dir()` of a job on a cluster, once or until the job ends."""

import itertools
import time
from collections.abc import Iterator

from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_cli.files.mirror import Mirror
from virtualflow_cli.remote.connection import ApiServer
from virtualflow_cli.remote.job_reader import OUTAGE_SECONDS, JobReader
from virtualflow_cli.remote.pod_files import SILENCE_SECONDS, chief_of, chiefs_output, stored_files
from virtualflow_cli.remote.pod_process import CutOff
from virtualflow_cli.remote.storage_pod import NoResults, Warn, note_fetched

LOOKS_PER_COPY = 2
"""The job is read each second. Its files are listed less often, since that takes the chief's time."""


def copy_output(reader: JobReader, mirror: Mirror, warn: Warn) -> None:
    job = reader.read()
    if chief := chief_of(job):
        try:
            with chiefs_output(reader.connection, job, chief) as output:
                return mirror.update(output)
        except CutOff:
            if not (job := reader.read()).spec.checkpoint and not job.status.finished:
                raise
    _copy_stored(reader.connection, job, mirror, warn)


def follow_output(reader: JobReader, mirror: Mirror, warn: Warn) -> None:
    """Copies from one chief after another, and from the storage when the job is suspended or has ended."""
    mirror.folder.mkdir(parents=True, exist_ok=True)
    for (chief, resting_phase), looks in itertools.groupby(reader.follow(), _place_of_files):
        if chief:
            _follow_chief(reader.connection, looks, chief, mirror)
        elif resting_phase:
            try:
                _copy_stored(reader.connection, next(looks), mirror, warn)
            except NoResults as error:
                warn(f"{mirror.folder} has the files as they were last seen. {error}")


def _follow_chief(connection: ApiServer, looks: Iterator[Job], chief: str, mirror: Mirror) -> None:
    """Copies until the looks at the job end. A chief that has died is still in its status for a while."""
    copied = time.monotonic()
    for job in looks:
        try:
            with chiefs_output(connection, job, chief) as output:
                for _ in itertools.islice(itertools.chain([job], looks), None, None, LOOKS_PER_COPY):
                    mirror.update(output)
                    copied = time.monotonic()
        except CutOff:
            if time.monotonic() - copied > OUTAGE_SECONDS + SILENCE_SECONDS:
                raise


def _place_of_files(job: Job) -> tuple[str | None, Phase | None]:
    """Returns the chief's pod, and the phase if that is one in which the files do not change."""
    is_at_rest = job.status.finished or job.status.phase == Phase.SUSPENDED
    return chief_of(job), job.status.phase if is_at_rest else None


def _copy_stored(connection: ApiServer, job: Job, mirror: Mirror, warn: Warn) -> None:
    with stored_files(connection, job, warn) as stored:
        mirror.update(stored / "output")
    if mirror.has_files:  # Otherwise the job's one result is its weights, which only an export fetches.
        note_fetched(connection, job)
