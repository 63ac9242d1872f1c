"""The chief's record of every step, from which `virtualflow report` draws a local job."""

import contextlib
import os
import time
from pathlib import Path

from virtualflow_api.history import Sample
from virtualflow_api.messages import Progress


class HistoryFile:
    """Appends each step's metrics to a file of this worker's, if the job has a folder for those."""

    def __init__(self, folder: str | None, worker: int) -> None:
        self._path = Path(folder, f"worker-{worker}.jsonl") if folder else None
        self._file: int | None = None
        self._last = Progress()

    def note(self, progress: Progress) -> None:
        if not self._path or (progress.step, progress.metrics) == (self._last.step, self._last.metrics):
            return
        self._last = progress
        sample = Sample(
            step=progress.step, time=time.time(), metrics=progress.metrics, speed=progress.examples_per_second
        )
        with contextlib.suppress(OSError):  # A full disk costs the record, not the run.
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.write(self._file, f"{sample.to_json()}\n".encode())  # Unbuffered, so that a kill loses nothing.
