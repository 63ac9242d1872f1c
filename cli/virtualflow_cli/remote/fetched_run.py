"""The stored files of a job on a cluster, copied to this machine as they are needed."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from virtualflow.core.codec import Tree
from virtualflow.core.storage.folder import Folder
from virtualflow_cli.files.mirror import Mirror
from virtualflow_cli.files.source import Source
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.pod_files import stored_files
from virtualflow_cli.remote.storage_pod import Warn
from virtualflow_cli.stored_run import StoredRun


@dataclass(frozen=True)
class FetchedRun(StoredRun):
    """A run whose `folder` has only the files that `fetch` has been asked for."""

    reach: Callable[[], contextlib.AbstractContextManager[Source]]
    """Opens the job's stored files."""

    def __str__(self) -> str:
        assert self.job
        return f"vfj/{self.job.metadata.name}"

    def fetch(self, *starts: str) -> None:
        with self.reach() as source:
            Mirror(Path(self.folder.url)).update(source, lambda name: name.startswith(starts))

    def checkpoint_steps(self) -> dict[str, int]:
        with self.reach() as source:
            return {name: step for name, step in source.checkpoint_steps().items() if not self.is_void(name)}

    def checkpoints(self) -> Iterator[tuple[str, Tree]]:
        for wanted in self.checkpoint_steps():
            self.fetch(f"checkpoints/{wanted}")
            yield from ((name, outline) for name, outline in super().checkpoints() if name == wanted)


@contextlib.contextmanager
def fetched_run(reader: JobReader, warn: Warn) -> Iterator[StoredRun]:
    """Yields the job's run with its record of steps. It holds no pod meanwhile, so another run's finds room."""
    job = reader.read()
    with tempfile.TemporaryDirectory() as folder:
        run = FetchedRun(Folder(folder), None, job, partial(stored_files, reader.connection, job, warn))
        run.fetch("steps/")
        yield run
