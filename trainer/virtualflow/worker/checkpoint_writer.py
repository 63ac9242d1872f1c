"""Writing checkpoints off the training path."""

from collections.abc import Callable

from virtualflow.checkpoint.store import Store
from virtualflow.codec import Tree
from virtualflow.worker.clock import Clock
from virtualflow.worker.reporter import Reporter
from virtualflow_api.messages import CHECKPOINT_FAILED


class CheckpointWriter:
    """Writes one checkpoint at a time, and of those that wait only the newest. A failure costs a warning."""

    def __init__(self, store: Store, clock: Clock, reporter: Reporter, upload_output: Callable[[], None]) -> None:
        self._store = store
        self._clock = clock
        self._reporter = reporter
        self._upload_output = upload_output
        self._next: Tree = None
        self._busy = False
        self._written: tuple[int, int] | None = None
        self._last = self._clock.now()
        self._changed = clock.condition()
        clock.start_thread("checkpoint", self._work, background=True)

    @property
    def due(self) -> bool:
        return not self._busy and self._clock.now() - self._last >= self._store.storage.every_seconds

    def submit(self, checkpoint: Tree) -> None:
        with self._changed:
            self._next, self._busy, self._last = checkpoint, True, self._clock.now()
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
            self._reporter.warn(
                CHECKPOINT_FAILED, f"A checkpoint could not be written to {folder}: {error}. Older ones are kept."
            )
        else:
            self._written = checkpoint["call"], checkpoint["tick"]
            self._reporter.withdraw(CHECKPOINT_FAILED)
            self._reporter.update(checkpoint_step=checkpoint["step"])
