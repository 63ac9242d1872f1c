"""Clears a folder for a job that starts afresh, and keeps the files of the job that was there."""

import itertools
import shutil
from datetime import UTC, datetime
from pathlib import Path

from virtualflow_api.job import Job
from virtualflow_cli.local.folder import JobFolder


def set_aside(folder: JobFolder, old: Job | None) -> Path:
    """Moves the old job's files into a job folder of their own, and returns it.

    It is safe to call again if cut short.
    """
    created = (old and old.metadata.creation_timestamp) or datetime.now(UTC)
    name = f"{created.astimezone(UTC):%Y%m%dT%H%M%SZ}"
    places = (folder.earlier / (f"{name}-{number}" if number else name) for number in itertools.count())
    aside = JobFolder(next(place for place in places if not place.exists()))
    aside.path.mkdir(parents=True)
    if old:
        try:
            aside.store.write(old.model_copy(deep=True))
        except OSError:
            aside.path.rmdir()
            raise
    for source in (
        folder.checkpoints,
        folder.calls,
        folder.steps,
        folder.output,
        folder.void,
        folder.history,
        folder.logs,
    ):
        if source.is_dir():
            # The folder itself stays, since it may be a link to another disk, or a mount point.
            (target := aside.path / source.name).mkdir()
            for path in list(source.iterdir()):
                shutil.move(path, target / path.name)
    return aside.path
