"""The file locks by which the commands that share a job's folder keep out of each other's way."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from virtualflow_cli.errors import UserError

WAKE_SIGNAL = signal.SIGURG
"""A process ignores this unless it has asked for it, so it does no harm if the id has come to mean another one."""


class FolderLocks:
    """The two locks of a job's folder. The kernel releases them when their holder dies, so none is ever stale."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._edit = folder / ".edit.lock"
        self._run = folder / ".run.lock"

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Waits until nobody else is changing the stored job, and keeps others from changing it."""
        with self._edit.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps other `virtualflow run` commands out of the folder. Raises `UserError` if one is there already."""
        with self._run.open("a") as lock:
            try:
                with self.editing():  # This rules out that `is_running` holds the lock for a moment just now.
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"A job is already running in {self._folder}. Stop it, or use another --dir.") from None
            with contextlib.suppress(OSError):
                os.ftruncate(lock.fileno(), 0)
                os.write(lock.fileno(), b"%d" % os.getpid())
            yield

    def wake_runner(self) -> None:
        """Has the folder's `virtualflow run` look at its job now. If this fails, it looks a moment later."""
        with contextlib.suppress(OSError, ValueError):
            if self.is_running() and (pid := int(self._run.read_bytes())) > 0:
                os.kill(pid, WAKE_SIGNAL)

    def is_running(self) -> bool:
        """Returns whether a `virtualflow run` command is at work in the folder."""
        try:
            with self._edit.open() as edit, self._run.open() as run:
                fcntl.flock(edit, fcntl.LOCK_SH)
                fcntl.flock(run, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
