"""Keeping `vf.output_dir()` in the job's storage. Chief-only code counts as done only once its files are there."""

from pathlib import Path

from virtualflow.checkpoint.outages import may_pass
from virtualflow.checkpoint.output import Output
from virtualflow.checkpoint.store import Store
from virtualflow.protocol.journal import Journal
from virtualflow.worker.reporter import Reporter
from virtualflow_api.messages import OUTPUT_NOT_STORED


class OutputKeeper:
    def __init__(self, store: Store | None, journal: Journal, reporter: Reporter) -> None:
        self.failure = ""
        """Why the last upload failed."""
        self.is_cut_off = False
        """That failure may pass."""
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._output: Output | None = None
        self._stretches: set[int] = set()
        """Those that this worker has run as chief."""

    @property
    def is_behind(self) -> bool:
        return bool(self._stretches - self._journal.performed)

    def open(self) -> Path | None:
        self._output = Output(self._store) if self._store else None
        return self._output.path if self._output else None

    def download(self) -> None:
        if self._output:
            self._output.download()

    def end_stretch(self, stretch: int) -> None:
        self._stretches = self._stretches | {stretch}
        self.upload()

    def upload(self) -> bool:
        """From any thread. A failure costs a warning."""
        stretches = self._stretches
        try:
            if self._output:
                self._output.upload()
        except OSError as error:
            self.is_cut_off = may_pass(error)
            self.failure = f"In vf.output_dir(), {error}."
            self._reporter.warn(OUTPUT_NOT_STORED, f"{self.failure} It is tried again with each checkpoint.")
            return False
        self._reporter.withdraw(OUTPUT_NOT_STORED)
        self._journal.note(performed=stretches)
        return True
