"""A local job's folder, which stands in for the API server."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from virtualflow_api.job import Job, JobSpec
from virtualflow_cli.local.plain_text import with_margin
from virtualflow_cli.local.reserve import Reserve

FORMAT = 1
STATUS_BYTES = 128 << 10
"""How much the status can grow on a full disk."""


class LocalError(Exception):
    """Something that the user can mend. Its message says how."""

    def __str__(self) -> str:
        return with_margin(super().__str__())  # It may quote a manifest or a path.


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def explain(error: ValidationError) -> str:
    def line(problem: Any) -> str:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        given = "" if problem["type"] == "missing" else f" (got {repr(problem['input'])[:80]})"
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}{given}"

    return "\n".join(map(line, error.errors()[:10]))


def revised(spec: JobSpec, **changes: Any) -> JobSpec:
    try:
        return JobSpec.model_validate({**spec.model_dump(), **changes})
    except ValidationError as error:
        raise LocalError(explain(error)) from None


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        # Private, because a job's environment may hold credentials.
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.job_path = self.path / "job.json"
        self.workers = self.path / "workers"
        self.logs = self.path / "logs"
        self.history = self.path / "history"
        self.checkpoints = self.path / "checkpoints"
        self.calls = self.path / "calls"
        self.steps = self.path / "steps"
        self.working_directory = self.path / "started-in"
        """It holds the path of the folder in which the job was last started."""
        self.output = self.path / "output"
        self.void = self.path / "void"
        self.earlier = self.path / "earlier"
        self.was_full = False
        """Whether a write through this object has found the disk full."""
        self._reserve = Reserve(self.job_path)

    def stored(self) -> bytes:
        return self._reserve.read()

    def read(self) -> Job:
        try:
            stored = json.loads(self.stored())
            if stored["format"] > FORMAT:
                raise LocalError(f"{self.path} was written by a later release of VirtualFlow. Upgrade to open it.")
            return Job.model_validate(stored["job"])
        except (FileNotFoundError, NotADirectoryError):
            raise LocalError(f"{self.path} holds no job. Give the folder that `virtualflow run --dir` got.") from None
        except (ValueError, KeyError, TypeError):
            raise LocalError(
                f"{self.job_path} is not a VirtualFlow job. Move it away, or use another folder."
            ) from None

    def write(self, job: Job) -> None:
        """Call it under `editing`."""
        job.metadata.resource_version = str(int(job.metadata.resource_version or 0) + 1)
        text = json.dumps({"format": FORMAT, "job": job.to_dict()}, indent=2)
        try:
            write_whole(self.job_path, text)
        except OSError as error:
            self.was_full |= is_disk_full(error)
            if not (is_disk_full(error) and self.job_path.exists() and self._reserve.path.exists()):
                raise
            self._reserve.write(text)

    def reserve_space(self, job: Job) -> None:
        """Lets `write` go on when the disk fills up, until `running` ends."""
        if not self._reserve.is_in_use():
            self._reserve.allocate(2 * len(json.dumps(job.to_dict(), indent=2)) + STATUS_BYTES)

    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("*.vfckpt"))

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        with open(self.path / ".edit.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes the folder, and keeps other `virtualflow run` commands out of it."""
        for folder in (self.workers, self.logs, self.history):
            folder.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".run.lock", "a") as lock:
            try:
                with self.editing():  # So that `is_running` is not holding the lock just now.
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LocalError(f"A job is already running in {self.path}. Stop it, or use another --dir.") from None
            try:
                yield
            finally:
                with contextlib.suppress(OSError), self.editing():
                    self._tidy()

    def _tidy(self) -> None:
        """Removes what killed writers have left, and the reserve unless the disk is still too full for its text."""
        for partial in [*self.path.glob(".job.json.[0-9]*"), *self.workers.glob(".*.json.[0-9]*")]:
            partial.unlink()
        if self._reserve.is_in_use():
            write_whole(self.job_path, self.stored().decode())
        self._reserve.path.unlink(missing_ok=True)

    def is_running(self) -> bool:
        """Whether a `virtualflow run` command is at work here."""
        try:
            with open(self.path / ".edit.lock") as turn, open(self.path / ".run.lock") as lock:
                fcntl.flock(turn, fcntl.LOCK_SH)
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def patch(self, **changes: Any) -> None:
        self.read()  # A folder that holds no job is left as it is.
        with self.editing():
            job = self.read()
            job.spec = revised(job.spec, **changes)
            job.metadata.generation += 1
            self.write(job)

    def key(self) -> bytes:
        path = self.path / ".key"
        if not path.exists():
            write_whole(path, secrets.token_hex(32))
        return path.read_bytes()
