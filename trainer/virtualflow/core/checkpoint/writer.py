"""Writing checkpoints off the training path."""

import logging
from collections.abc import Callable
from functools import partial

from virtualflow.core import codec
from virtualflow.core.checkpoint.archive import LARGE_BYTES
from virtualflow.core.checkpoint.journal_files import CALLS_PER_FILE
from virtualflow.core.checkpoint.output_hooks import OutputHooks
from virtualflow.core.checkpoint.store import Store, position_of
from virtualflow.core.codec import Tree
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.storage.outages import may_pass
from virtualflow_api.audit import Rollback
from virtualflow_api.messages import CHECKPOINT_FAILED

log = logging.getLogger(__name__)

HUNG_SECONDS = 60
HUNG_FACTOR = 5
"""A write is taken to hang when it also lasts this many times as long as the one before."""


class CheckpointWriter:
    """Writes one checkpoint at a time on its own thread, and of those that wait only the newest.

    A failure becomes a warning in the report, and training goes on.
    """

    def __init__(self, store: Store, clock: Clock, reporter: Reporter, journal: Journal, output: OutputHooks) -> None:
        self.failure = ""
        """The message that says why the last write failed."""
        self.is_cut_off = False
        """Whether that failure was an outage, which may pass."""
        self._hung_at: float | None = None
        self._usual_seconds = 0.0
        self._journal = journal
        self._store = store
        self._clock = clock
        self._reporter = reporter
        self._output = output
        self._next: Callable[[], None] | None = None
        self._busy = False
        self._written: tuple[int, int, int] | None = None
        self._measured = 0
        """The results of so many calls are known to be small, or are archived."""
        self._last = self._clock.now()
        self._changed = clock.condition()
        clock.start_thread("checkpoint", self._work, background=True)

    @property
    def due(self) -> bool:
        """Whether the writer is idle and it is time for the next periodic checkpoint."""
        return not self._busy and self._clock.now() - self._last >= self._store.storage.every_seconds

    def warn_if_hung(self) -> None:
        """Warns of a write that takes too long. A hard NFS mount raises no error, however long its server is away."""
        with self._changed:
            if self._hung_at is not None and self._clock.now() > self._hung_at:
                self._hung_at = None
                self._reporter.warn(
                    CHECKPOINT_FAILED,
                    f"Writing a checkpoint to {self._store.folder.url} has taken over {HUNG_SECONDS} s, so the storage "
                    "is slow or hangs. Training goes on, and older checkpoints are kept.",
                )

    def submit(self, checkpoint: Tree, confirms: bool = False, is_leaving: bool = False) -> None:
        """Queues a checkpoint and returns at once. With `confirms`, it is read back after it is written."""
        self._start(partial(self._write, checkpoint | self._output.listed(), confirms, is_leaving))

    def retract(self, rollback: Rollback) -> None:
        """Removes the checkpoints that a rollback makes void, once any write under way has ended."""

        def discard() -> None:
            try:
                self._store.discard([rollback])
                self._output.note_dispute()
            except Exception as error:
                log.warning(f"checkpoints that may hold wrong results are left for the next worker to remove: {error}")

        self._output.stop()
        self._start(discard)

    def _start(self, work: Callable[[], None]) -> None:
        with self._changed:
            self._next, self._busy, self._last = work, True, self._clock.now()
            self._changed.notify_all()

    def flush(self, seconds: float | None = None) -> None:
        """Waits until the writer is idle, or until `seconds` have passed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, seconds)

    def write_now(self, checkpoint: Tree) -> bool:
        """Writes the checkpoint of a worker that leaves, waits for that, and returns whether it is stored."""
        self.submit(checkpoint, is_leaving=True)
        self.flush()
        return self._written == position_of(checkpoint)

    def write_last(self, checkpoint: Tree) -> bool:
        """Returns whether the checkpoint is stored and known to open. If it is there already, it is only read."""
        self.flush()
        self._written = None
        self.submit(checkpoint, confirms=True)
        self.flush()
        return self._written is not None

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next is not None)
                work, self._next, began = self._next, None, self._clock.now()
                self._hung_at = began + max(HUNG_SECONDS, HUNG_FACTOR * self._usual_seconds)
            assert work
            work()
            del work
            with self._changed:
                self._busy, self._hung_at = self._next is not None, None
                self._usual_seconds = self._clock.now() - began
                self._changed.notify_all()

    def _write(self, checkpoint: Tree, confirms: bool, is_leaving: bool) -> None:
        try:
            checkpoint |= self._output.store_for_checkpoint(is_leaving)
            self._archive(checkpoint)
            self._store.write(checkpoint)
            if confirms:
                self._store.confirm(checkpoint)
        except Exception as error:
            self.is_cut_off = may_pass(error)
            self.failure = f"A checkpoint could not be written to {self._store.folder.url}: {error}."
            self._reporter.warn(CHECKPOINT_FAILED, f"{self.failure} Older ones are kept.")
        else:
            self._written = position_of(checkpoint)
            self._reporter.withdraw(CHECKPOINT_FAILED)
            self._reporter.update(checkpoint_step=checkpoint["step"])

    def _archive(self, checkpoint: Tree) -> None:
        """Moves large results, and the states of models that the script has let go of, into the archive."""
        records, released = checkpoint["journal"]["records"], set(checkpoint["journal"].get("released", ()))
        # The newest state stays, so that one file is enough to export it.
        newest = next((call for call in reversed(range(len(records))) if records[call]["parts"]), -1)
        for call, record in enumerate(records[:-1]):
            least_bytes = {"result": LARGE_BYTES} if call >= self._measured else {}
            if record["parts"] and record["subject"] in released and call < newest:
                least_bytes["parts"] = LARGE_BYTES if newest - call < CALLS_PER_FILE else 0  # Small ones add up.
            files = self._journal.records[call].archived
            for field, least in least_bytes.items():
                if field not in files and codec.size(record[field]) > least:
                    files = files | {field: self._store.archive.put(call, field, record[field])}
            if files.keys() - record["archived"].keys():
                records[call] = record | dict.fromkeys(files) | {"archived": record["archived"] | files}
                self._journal.note_archived({call: files})
        self._measured = max(self._measured, len(records) - 1)
