"""Writing checkpoints off the training path."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

from virtualflow.checkpoint.store import Store
from virtualflow.task import Tree
from virtualflow.worker.link import OperatorLink
from virtualflow_api.messages import CHECKPOINT_FAILED

NICENESS = 10
"""The writer takes the time in which a core is idle, and a tenth of a core that never is."""


class Writer:
    """Writes one checkpoint at a time, and of those that wait only the newest. A failure costs a warning."""

    def __init__(self, store: Store, link: OperatorLink, upload_output: Callable[[], None]) -> None:
        self._store = store
        self._link = link
        self._upload_output = upload_output
        self._next: Tree = None
        self._busy = False
        self._written: tuple[int, int] | None = None
        self._last = time.monotonic()
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="virtualflow-checkpoint", daemon=True).start()

    @property
    def due(self) -> bool:
        return not self._busy and time.monotonic() - self._last >= self._store.storage.every_seconds

    def submit(self, checkpoint: Tree) -> None:
        with self._changed:
            self._next, self._busy, self._last = checkpoint, True, time.monotonic()
            self._changed.notify_all()

    def flush(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, seconds)

    def write_now(self, checkpoint: Tree) -> bool:
        self.submit(checkpoint)
        self.flush()
        return self._written == (checkpoint["call"], checkpoint["tick"])

    def ensure(self, checkpoint: Tree) -> None:
        """Writes a checkpoint, unless this writer has already written one of its position."""
        self.flush()
        if self._written != (checkpoint["call"], checkpoint["tick"]):
            self.write_now(checkpoint)

    def _work(self) -> None:
        _give_way()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next is not None)
                checkpoint, self._next = self._next, None
            self._write(checkpoint)
            del checkpoint
            with self._changed:
                self._busy = self._next is not None
                self._changed.notify_all()

    def _write(self, checkpoint: Tree) -> None:
        try:
            self._upload_output()
            self._store.write(checkpoint)
        except Exception as error:
            folder = self._store.folder.url
            self._link.warn(
                CHECKPOINT_FAILED, f"A checkpoint could not be written to {folder}: {error}. Older ones are kept."
            )
        else:
            self._written = checkpoint["call"], checkpoint["tick"]
            self._link.withdraw(CHECKPOINT_FAILED)
            self._link.update(checkpoint_step=checkpoint["step"])


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere, a priority belongs to the whole process.
        with contextlib.suppress(OSError):
            os.nice(NICENESS)
