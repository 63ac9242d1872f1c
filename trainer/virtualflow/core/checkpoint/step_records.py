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
_NAME = re.compile(r"block-(\d+)-worker-(\d+)\.vfsteps")


class StepNote(BaseModel):
    """What holds from a step on."""

    step: int
    call: int
    """Its index."""
    fingerprint: dict[str, str]
    numerics: dict[str, str]
    watched: list[str]
    global_batch_size: int | None = None
    """The job's, if it sets one."""
    variables: dict[str, str] = {}
    """The checksums of all, where the step is a call's first or would follow its last."""
    ends_call: bool = False


class Block(NamedTuple):
    facts: dict[int, StepRecord]
    notes: list[StepNote]

    def note_at(self, step: int) -> StepNote | None:
        return next((note for note in reversed(self.notes) if note.step <= step and not note.ends_call), None)


class StepFiles:
    def __init__(self, job_folder: Folder) -> None:
        self._folder = job_folder / "steps"

    def write(self, number: int, worker: int, facts: Sequence[StepRecord], notes: Sequence[StepNote]) -> None:
        variables = np.zeros((len(facts), max((len(each.variables) for each in facts), default=0)), np.uint16)
        for row, each in zip(variables, facts, strict=True):
            row[: len(each.variables)] = each.variables[:MAX_WATCHED]
        types = np.int64, np.float32, np.float32, np.uint32, np.uint32
        with np.errstate(over="ignore"):
            columns = {
                name: np.array([getattr(each, name) for each in facts], type)
                for name, type in zip(StepRecord._fields, types, strict=False)
            }
        tree = {"format": FORMAT, **columns, "variables": variables, "notes": [note.model_dump() for note in notes]}
        with self._folder.create(f"block-{number:09d}-worker-{worker}.vfsteps") as file:
            format.write(file, tree)

    def prune(self) -> None:
        files = self._files()
        older = sorted(files)[1:-NEWEST_BLOCKS]
        kept = thinned({str(number): number for number in older}, OLDER_BLOCKS - 1, max(files, default=0))
        for name in (name for number in older if str(number) not in kept for _, name in files[number]):
            self._folder.remove(name)

    def numbers(self) -> list[int]:
        return sorted(self._files())

    def read(self, number: int) -> Block:
        """Where workers tell of a step differently, the job has gone back, so the later worker's account holds."""
        merged = Block({}, [])
        for block in self._blocks(number):
            parted = min(
                (s for s, each in block.facts.items() if differ(each, merged.facts.get(s, each))), default=None
            )
            facts = {step: each for step, each in merged.facts.items() if parted is None or step < parted}
            again = {(note.step, note.call, note.ends_call) for note in block.notes if note.variables}
            notes = [
                note
                for note in merged.notes
                if (parted is None or note.step <= parted) and (note.step, note.call, note.ends_call) not in again
            ]
            merged = Block(facts | block.facts, notes + block.notes)
        return Block(
            dict(sorted(merged.facts.items())), sorted(merged.notes, key=lambda n: (n.step, n.call, n.ends_call))
        )

    def _blocks(self, number: int) -> Iterator[Block]:
        for _, name in sorted(self._files().get(number, [])):
            with contextlib.suppress(FileNotFoundError, format.Corrupt):
                with self._folder.open(name) as file:
                    tree = format.read(file.read())
                if tree["format"] > FORMAT:
                    raise FatalError(f"{self._folder.url}/{name} was written by a later release. Upgrade VirtualFlow.")
                rows = zip(*(tree[field].tolist() for field in StepRecord._fields), strict=True)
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
    return bool(one.data and other.data and one.data != other.data)


def other_variables(one: StepRecord, other: StepRecord) -> list[int]:
    """Their places among the watched ones."""
    return [index for index, (a, b) in enumerate(zip(one.variables, other.variables, strict=False)) if a != b]


def differ(one: StepRecord, other: StepRecord) -> bool:
    return one.result != other.result or other_data(one, other) or bool(other_variables(one, other))
