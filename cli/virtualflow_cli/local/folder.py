"""The layout of a local job's folder, which is the one that `virtualflow run --dir` names."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from virtualflow_api.atomic_file import is_partial, write_private_text
from virtualflow_cli.local.job_store import JobStore
from virtualflow_cli.local.locks import FolderLocks


class JobFolder:
    """Knows where each of a local job's files lies. The job itself is read and written through `store`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.locks = FolderLocks(self.path)
        self.store = JobStore(self.path, self.locks)
        self.workers = self.path / "workers"
        self.logs = self.path / "logs"
        self.history = self.path / "history"
        self.checkpoints = self.path / "checkpoints"
        self.calls = self.path / "calls"
        self.steps = self.path / "steps"
        self.working_directory = self.path / "started-in"
        """This file holds the path of the folder in which the job was last started."""
        self.output = self.path / "output"
        self.void = self.path / "void"
        self.earlier = self.path / "earlier"

    def started_in(self) -> str | None:
        """Returns the folder in which the job was last started, if that still exists."""
        path = os.fsdecode(self.working_directory.read_bytes()) if self.working_directory.exists() else ""
        return path if os.path.isdir(path) else None

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("*.vfckpt"))

    def key(self) -> bytes:
        """Returns the secret from which the workers' key is derived. The first call makes it."""
        path = self.path / ".key"
        if not path.exists():
            write_private_text(path, secrets.token_hex(32))
        return path.read_bytes()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes the folder and holds it for one `virtualflow run`. Afterwards it removes the temporary files."""
        for folder in (self.workers, self.logs, self.history):
            folder.mkdir(parents=True, exist_ok=True)
        with self.locks.running():
            try:
                yield
            finally:
                with contextlib.suppress(OSError), self.locks.editing():
                    # A writer that was killed leaves its partial file behind.
                    for path in [*self.path.iterdir(), *self.workers.iterdir()]:
                        if is_partial(path.name):
                            path.unlink()
                    self.store.release_space()
