"""The record of a job's steps, in blocks under `steps/`. This is step record format 1.

A block is a file like a checkpoint, with a `Block` as its tree. Each chief writes what it has seen under its own name.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.thinning import thinned
from virtualflow.core.errors import FatalError
from virtualflow.core.storage.folder import Folder
from virtualflow.core.task import MAX_WATCHED, StepRecord

FORMAT = 1
BLOCK_STEPS = 4096
NEWEST_BLOCKS = 32
OLDER_BLOCKS = 32
_COLUMNS = {"step": np.int64, "loss": np.float32, "gradient_norm": np.float32, "data": np.uint32, "result": np.uint32}
"""The stored names and types of a `StepRecord`'s fields, in its order. The last one, `variables`, is a matrix."""
_NAME = re.compile(r"block-(\d+)-worker-(\d+)\.vfsteps")


class StepNote(BaseModel):
    """Describes the call and the numerics that are in effect from one step on."""

    step: int
    call: int
    """The index of the call."""
    fingerprint: dict[str, str]
    numerics: dict[str, str]
    watched: list[str]
    global_batch_size: int | None = None
    """The job's `globalBatchSize`, if it sets one."""
    variables: dict[str, str] = {}
    """The checksum of every variable by name. It is filled in only at the start and the end of a call."""
    ends_call: bool = False


class Block(NamedTuple):
    """The records of up to `BLOCK_STEPS` steps by step number, and the notes on those steps."""

    records: dict[int, StepRecord]
    notes: list[StepNote]

    def note_at(self, step: int) -> StepNote | None:
        """Returns the note that is in effect at this step."""
        return next((note for note in reversed(self.notes) if note.step <= step and not note.ends_call), None)


class StepFiles:
    """The job's `steps/` folder."""

    def __init__(self, job_folder: Folder) -> None:
        self._folder = job_folder / "steps"

    def write(self, number: int, worker: int, records: Sequence[StepRecord], notes: Sequence[StepNote]) -> None:
        variables = np.zeros((len(records), max((len(each.variables) for each in records), default=0)), np.uint16)
        for row, each in zip(variables, records, strict=True):
            row[: len(each.variables)] = each.variables[:MAX_WATCHED]
        with np.errstate(over="ignore"):
            columns = {
                name: np.array([each[index] for each in records], dtype)
                for index, (name, dtype) in enumerate(_COLUMNS.items())
            }
        tree = {"format": FORMAT, **columns, "variables": variables, "notes": [note.model_dump() for note in notes]}
        with self._folder.create(f"block-{number:09d}-worker-{worker}.vfsteps") as file:
            format.write(file, tree)

    def prune(self) -> None:
        """Keeps the first block and the newest ones, and thins out those in between."""
        files = self._files()
        older = sorted(files)[1:-NEWEST_BLOCKS]
        kept = thinned({str(number): number for number in older}, OLDER_BLOCKS - 1, max(files, default=0))
        for name in (name for number in older if str(number) not in kept for _, name in files[number]):
            self._folder.remove(name)

    def numbers(self) -> list[int]:
        """Returns the numbers of the stored blocks in order."""
        return sorted(self._files())

    def read(self, number: int) -> Block:
        """Merges all workers' files of a block. If they disagree, the job has gone back, so the later worker wins."""
        merged = Block({}, [])
        for block in self._blocks(number):
            parted = min(
                (s for s, each in block.records.items() if differ(each, merged.records.get(s, each))), default=None
            )
            records = {step: each for step, each in merged.records.items() if parted is None or step < parted}
            again = {(note.step, note.call, note.ends_call) for note in block.notes if note.variables}
            notes = [
                note
                for note in merged.notes
                if (parted is None or note.step <= parted) and (note.step, note.call, note.ends_call) not in again
            ]
            merged = Block(records | block.records, notes + block.notes)
        return Block(
            dict(sorted(merged.records.items())), sorted(merged.notes, key=lambda n: (n.step, n.call, n.ends_call))
        )

    def _blocks(self, number: int) -> Iterator[Block]:
        for _, name in sorted(self._files().get(number, [])):
            with contextlib.suppress(FileNotFoundError, format.Corrupt):
                with self._folder.open(name) as file:
                    tree = format.read(file.read())
                if tree["format"] > FORMAT:
                    raise FatalError(f"{self._folder.url}/{name} was written by a later release. Upgrade VirtualFlow.")
                rows = zip(*(tree[field].tolist() for field in (*_COLUMNS, "variables")), strict=True)
                yield Block(
                    {row[0]: StepRecord(*row) for row in rows}, list(map(StepNote.model_validate, tree["notes"]))
                )

    def _files(self) -> dict[int, list[tuple[int, str]]]:
        files: dict[int, list[tuple[int, str]]] = {}
        for match in filter(None, map(_NAME.fullmatch, self._folder.names())):
            files.setdefault(int(match[1]), []).append((int(match[2]), match[0]))
        return files


def block_of(step: int) -> int:
    return (step - 1) // BLOCK_STEPS


def other_data(one: StepRecord, other: StepRecord) -> bool:
    """Tells whether two records of a step are known to come from different batches."""
    return bool(one.data and other.data and one.data != other.data)


def other_variables(one: StepRecord, other: StepRecord) -> list[int]:
    """Returns the indexes of the watched variables in which two records of a step differ."""
    return [index for index, (a, b) in enumerate(zip(one.variables, other.variables, strict=False)) if a != b]


def differ(one: StepRecord, other: StepRecord) -> bool:
    return one.result != other.result or other_data(one, other) or bool(other_variables(one, other))
