"""Finds a job's checkpoints and its record of steps, from whatever folder or URL a user gives."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.step_records import StepFiles
from virtualflow.core.checkpoint.store import checkpoint_names, is_void, newest_jobs_first
from virtualflow.core.codec import Tree
from virtualflow.core.storage.folder import Folder
from virtualflow_api.job import Job
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder
from virtualflow_operator.control.storage import storage_under


@dataclass(frozen=True)
class StoredRun:
    """The files that a job has stored. `job` is None if only its storage was named, and `local` unless it is local."""

    folder: Folder
    local: JobFolder | None
    job: Job | None

    def __str__(self) -> str:
        return self.folder.url

    @property
    def steps(self) -> StepFiles:
        return StepFiles(self.folder)

    def fetch(self, *starts: str) -> None:
        """Makes sure that `folder` has the files whose paths start with one of these texts. Here it has all."""

    def is_void(self, checkpoint: str) -> bool:
        audit = self.job and self.job.status.ledger.audit
        return is_void(checkpoint, audit.rollbacks if audit else [])

    def checkpoint_steps(self) -> dict[str, int]:
        """Returns the step of each checkpoint that can be read, by its name and newest first."""
        return {name: outline["step"] for name, outline in self.checkpoints()}

    def checkpoints(self) -> Iterator[tuple[str, Tree]]:
        """Yields the name and the outline of each checkpoint that can be read, newest first."""
        for name in checkpoint_names(folder := self.folder / "checkpoints", self.is_void):
            with contextlib.suppress(FileNotFoundError, format.Corrupt):
                with folder.open(name) as file:
                    outline = format.read_outline(file)
                yield name, outline


def find_run(source: str) -> StoredRun:
    if "://" not in source and (local := JobFolder(Path(source))).store.path.exists():
        job = local.store.read()
        uri = job.spec.checkpoint and job.spec.checkpoint.uri
        is_here = not uri or local.checkpoints.is_dir() or local.steps.is_dir() or uri == str(local.path)
        return StoredRun(Folder(str(local.path) if is_here or not uri else storage_under(uri, job).folder), local, job)
    try:
        top = Folder(source if "://" in source else str(Path(source).absolute()))
        above = [Folder(top.url.rpartition("/")[0])] if top.url.endswith("/checkpoints") else []
        for folder in (top, *above, *(top / name for name in newest_jobs_first(top))):
            if checkpoint_names(folder / "checkpoints") or StepFiles(folder).numbers():
                return StoredRun(folder, None, None)
    except (ValueError, ImportError) as error:
        raise UserError(f"{source} cannot be read: {error}") from None
    raise UserError(
        f"There are no checkpoints and no record of steps in {source}. Give the folder that `virtualflow run --dir` "
        "got, or for a job on a cluster vfj/NAME or its storage: <location>/<namespace>/<name>."
    )
