"""Gathers a job's history: all of it from a local folder, or else the part that its status has kept."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from virtualflow.core.audit.spikes import SpikeDetector
from virtualflow.core.checkpoint.step_records import StepFiles
from virtualflow.core.storage.folder import Folder
from virtualflow_api.history import FORMAT, Entry, Mark, Sample, Shares, Spike, from_lines
from virtualflow_api.job import Job
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder


class Series:
    """The values of one quantity over the steps, which may be added in any order."""

    def __init__(self) -> None:
        self._numbers = array("d")

    def add(self, step: int, value: float, time: float = 0) -> None:
        self._numbers.extend((step, time, value))

    def by_step(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns the steps in order, and their values. For a step that was taken twice, the later value counts."""
        steps, times, values = np.array(self._numbers).reshape(-1, 3).T
        order = np.lexsort((times, steps))
        last = order[np.diff(steps[order], append=math.inf) != 0]
        return steps[last], values[last]


@dataclass
class RunHistory:
    """Everything that a report draws. It is `thinned` if it comes from the status, which keeps only a sample."""

    thinned: bool
    metrics: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    speed: Series = field(default_factory=Series)
    mappings: list[Shares] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    spikes: dict[int, Spike] = field(default_factory=dict)
    own: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    """These are each step's own loss and gradient norm, whereas the metrics are means over the epoch so far."""
    last_step: int = 0


def read_history(job: Job, folder: JobFolder | None) -> RunHistory:
    whole = folder is not None and any(folder.history.glob("*.jsonl"))
    history = RunHistory(thinned=not whole, last_step=job.status.step)
    for entry in _files(folder) if folder and whole else _status(job):
        history.last_step = max(history.last_step, entry.step)
        if isinstance(entry, Sample):
            for name, value in entry.metrics.items():
                history.metrics[name].add(entry.step, value, entry.time)
            if entry.speed:
                history.speed.add(entry.step, entry.speed, entry.time)
        elif isinstance(entry, Shares):
            # After going back to a checkpoint, the steps since are taken again.
            while history.mappings and history.mappings[-1].step >= entry.step:
                history.mappings.pop()
            history.mappings.append(entry)
        elif isinstance(entry, Spike):
            history.spikes[entry.step] = entry
        else:
            history.marks.append(entry)
    if folder and folder.steps.is_dir():
        _add_steps(history, StepFiles(Folder(str(folder.path))))
    history.marks.sort(key=lambda mark: (mark.time, mark.step))
    return history


def _add_steps(history: RunHistory, files: StepFiles) -> None:
    detector = SpikeDetector()
    for block in map(files.read, files.numbers()):
        starts = {note.step for note in block.notes if note.variables}
        for step, facts in block.records.items():
            detector = SpikeDetector() if step in starts else detector
            history.spikes.pop(step, None)  # It may be of a step that was undone.
            if spike := detector.see(step, facts.loss, facts.gradient_norm):
                history.spikes[step] = spike
            for name, value in (("loss", facts.loss), ("gradient norm", facts.gradient_norm)):
                if math.isfinite(value):
                    history.own[name].add(step, value)


def _files(folder: JobFolder) -> Iterator[Entry]:
    for path in sorted(folder.history.glob("*.jsonl")):
        with path.open("rb") as file:
            yield from from_lines(file)


def _status(job: Job) -> list[Entry]:
    if not (packed := job.status.history):
        return []
    if packed.version > FORMAT:
        raise UserError("The job's history was written by a later release of VirtualFlow. Upgrade to draw it.")
    try:
        return packed.unpack()
    except ValueError as error:
        raise UserError(f"status.history of the job is damaged ({error}). Fetch the job again.") from None
