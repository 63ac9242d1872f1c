"""A job's checkpoints: naming, finding and pruning them."""

import re
from collections.abc import Callable, Sequence

from virtualflow import codec
from virtualflow.checkpoint import format, weights
from virtualflow.checkpoint.archive import Archive
from virtualflow.checkpoint.folder import Folder
from virtualflow.checkpoint.frozen import COPY_THEM, FrozenFiles, Incomplete
from virtualflow.codec import Tree
from virtualflow.errors import FatalError
from virtualflow_api.messages import Storage

SUFFIX = ".vfckpt"
AFTER_NAN = "-after-nan"
"""In the names of checkpoints whose weights are not finite. They take the places only of their like."""
_NAME = re.compile(rf"(?:generation-(\d+)-)?call-(\d+)-tick-(\d+)-worker-\d+(?:{AFTER_NAN})?\{SUFFIX}")


class Store:
    def __init__(self, storage: Storage, worker: int) -> None:
        self.storage = storage
        self.folder = Folder(storage.folder)
        self._checkpoints = self.folder / "checkpoints"
        self.archive = Archive(self.folder)
        self._worker = worker
        self._frozen = FrozenFiles(self._checkpoints)
        self._named: dict[str, set[str]] = {}
        """The frozen arrays of each checkpoint that this worker has written."""

    def try_writing(self) -> None:
        name = f"trial-worker-{self._worker}"
        try:
            with self._checkpoints.create(name) as file:
                file.write(b"trial")
            self._checkpoints.remove(name)
        except Exception as error:
            raise FatalError(
                f"Checkpoints cannot be written to {self._checkpoints.url}: {error}. Check that it exists, and the "
                "template's credentials or the volume's permissions.",
                reason="StorageUnusable",
            ) from error

    def write(self, checkpoint: Tree) -> None:
        generation, call, tick = position = position_of(checkpoint)
        # The worker is in the name, and only older positions are pruned, so a woken ex-chief can harm nothing.
        kind = AFTER_NAN if checkpoint.get("non_finite_step") and not weights.are_finite(checkpoint) else ""
        name = f"call-{call:06d}-tick-{tick:012d}-worker-{self._worker}{kind}{SUFFIX}"
        name = f"generation-{generation:04d}-{name}" if generation else name
        names = self._checkpoints.names()
        if name not in names:
            stored = self._frozen.put(checkpoint)
            self._named[name] = set(codec.frozen_in(stored))
            with self._checkpoints.create(name) as file:
                format.write(file, stored)
        alike = (other for other in names if _NAME.match(other) and (AFTER_NAN in other) == bool(kind))
        older = sorted((other for other in alike if _position(other) < position), key=_position)
        kept = [other for other in older if _NAME.fullmatch(other)][-(self.storage.keep - 1) :]
        for other in older:
            if other not in kept:
                self._checkpoints.remove(other)
        self._prune_frozen({name, *filter(_NAME.fullmatch, names)} - (set(older) - set(kept)))

    def _prune_frozen(self, checkpoints: set[str]) -> None:
        """It waits until all that are left are this worker's own, since another's may name anything."""
        if checkpoints <= self._named.keys():
            known, self._named = self._named, {name: self._named[name] for name in checkpoints}
            for array in set().union(*known.values()).difference(*self._named.values()):
                self._frozen.remove(array)

    def origin(self) -> Folder | None:
        """The job folder to resume from: this job's own, or else that of the latest earlier job with a checkpoint."""
        if checkpoint_names(self._checkpoints):
            return self.folder
        if self.storage.earlier and self.storage.resume != "Never":
            parent = Folder(self.storage.earlier)
            for name in reversed(parent.names()):
                if checkpoint_names(parent / name / "checkpoints"):
                    return parent / name
        return None


def position_of(checkpoint: Tree) -> tuple[int, int, int]:
    """Later checkpoints have higher ones. A changed script may go back to an earlier call, in a new generation."""
    return checkpoint.get("generation", 0), checkpoint["call"], checkpoint["tick"]


def checkpoint_names(folder: Folder) -> list[str]:
    """Newest first."""
    return sorted(filter(_NAME.fullmatch, folder.names()), key=_position, reverse=True)


def read_newest(folder: Folder, warn: Callable[[str], None], among: Sequence[str] = ()) -> Tree:
    """Returns the newest checkpoint that is whole. `among` may narrow `checkpoint_names` down."""
    damaged: list[str] = []
    incomplete = False
    for name in among or checkpoint_names(folder):
        try:
            with folder.open(name) as file:
                data = file.read()
        except FileNotFoundError:
            if among or name in checkpoint_names(folder):
                raise
            return read_newest(folder, warn)  # A chief has written newer ones meanwhile, and pruned this.
        try:
            checkpoint = FrozenFiles(folder).get(format.read(data))
        except format.Corrupt as error:
            damaged.append(f"{name} ({error})")
            incomplete |= isinstance(error, Incomplete)
            continue
        if damaged:
            warn(f"Using {name}, because newer checkpoints in {folder.url} are damaged: {', '.join(damaged)}.")
        return checkpoint
    if incomplete:
        raise FatalError(
            f"No checkpoint in {folder.url} is whole: {', '.join(damaged)}. {COPY_THEM}", "CheckpointUnusable"
        )
    raise FatalError(
        f"Every checkpoint in {folder.url} is damaged: {', '.join(damaged)}. Restore one, or move them away to start "
        "over.",
        reason="CheckpointUnusable",
    )


def _position(name: str) -> tuple[int, ...]:
    match = _NAME.match(name)
    return tuple(map(int, match.groups("0"))) if match else ()
