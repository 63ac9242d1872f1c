"""A job's checkpoints: naming, finding and pruning them."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence

from virtualflow.core import codec
from virtualflow.core.checkpoint import format, weights
from virtualflow.core.checkpoint.archive import Archive
from virtualflow.core.checkpoint.frozen import COPY_THEM, FrozenFiles, Incomplete
from virtualflow.core.checkpoint.journal_files import JournalFiles
from virtualflow.core.checkpoint.thinning import thinned
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.storage import outages
from virtualflow.core.storage.folder import Folder
from virtualflow.core.storage.object_stores import Unfinished
from virtualflow_api.audit import Rollback
from virtualflow_api.messages import Storage

SUFFIX = ".vfckpt"
AFTER_NAN = "-after-nan"
"""This marks the name of a checkpoint whose weights are not finite. Such checkpoints replace only each other."""
VOID = ".void"
"""This ends the name of a checkpoint that a rollback has set aside. It is kept in case its owner trusts it anyway."""
_NAME = re.compile(rf"(?:generation-(\d+)-)?call-(\d+)-tick-(\d+)-worker-(\d+)(?:{AFTER_NAN})?\{SUFFIX}")
_JOB_FOLDER = re.compile(r"\d{8}T\d{6}Z-.*")
ABANDONED_SECONDS = 3600


class Store:
    """One worker's access to the job's folder in storage."""

    def __init__(self, storage: Storage, worker: int, pins: Callable[[], Sequence[Sequence[int]]] = list) -> None:
        """`pins` returns positions. For each, the newest checkpoint that is not past it is never pruned."""
        self._pins = pins
        self.storage = storage
        self.folder = Folder(storage.folder)
        self._checkpoints = self.folder / "checkpoints"
        self.archive = Archive(self.folder)
        self._worker = worker
        self._started = time.time()
        self._frozen = FrozenFiles(self._checkpoints)
        self._journal_files = JournalFiles(self.archive)
        self._named: dict[str, set[str]] = {}
        """The names of the frozen arrays in each checkpoint that this worker has written."""

    def try_writing(self) -> None:
        """Writes and removes a small file, so that unusable storage fails the job before its first step."""
        name = f"trial-worker-{self._worker}"

        def write() -> None:
            with self._checkpoints.create(name) as file:
                file.write(b"trial")
            self._checkpoints.remove(name)

        try:
            self._making_room(write)
        except Exception as error:
            if outages.may_pass(error):
                raise
            raise outages.unusable(self._checkpoints.url, error) from error

    def write(self, checkpoint: Tree) -> None:
        """Writes a checkpoint, prunes older ones, and removes what killed writers have left."""
        self._making_room(lambda: self._write(checkpoint))
        position, abandoned = position_of(checkpoint), max(self._started, time.time() - ABANDONED_SECONDS)

        def is_left_over(file: Unfinished) -> bool:
            return bool(file.time and file.time < abandoned) or () < _position(file.name) < position

        self._sweep(is_left_over)

    def confirm(self, checkpoint: Tree) -> None:
        """Reads back a checkpoint that this worker has written, and writes again whatever of it is damaged."""
        name = name_of(checkpoint, self._worker)
        checkpoint = self._journal_files.put(checkpoint, checks_all=True)
        if not damage_of(self._checkpoints, name):
            return
        stored = self._frozen.put(checkpoint, checks_all=True)
        with self._checkpoints.create(name) as file:
            format.write(file, stored)
        if damage := damage_of(self._checkpoints, name):
            raise format.Corrupt(f"{name} is damaged as soon as it is written: {damage}")

    def _making_room(self, write: Callable[[], None]) -> None:
        """Runs `write`, and on a full volume runs it again after removing what killed writers have left."""
        try:
            write()
        except OSError as error:
            if not (outages.is_full(error) and self._sweep(lambda file: True)):
                raise
            write()

    def _sweep(self, is_left_over: Callable[[Unfinished], bool]) -> bool:
        """Removes unfinished files, and returns whether there were any. It ignores errors, which harm no checkpoint."""
        removed = False
        with contextlib.suppress(Exception):
            for folder in (self._checkpoints, self.folder / "calls") if self.folder.local else (self.folder,):
                for file in filter(is_left_over, folder.unfinished()):
                    with contextlib.suppress(OSError):
                        file.remove()
                        removed = True
        return removed

    def _write(self, checkpoint: Tree) -> None:
        position, name = position_of(checkpoint), name_of(checkpoint, self._worker)
        names = self.discard(self.storage.rollbacks) if self.storage.rollbacks else self._checkpoints.names()
        if name not in names:
            stored = self._frozen.put(self._journal_files.put(checkpoint))
            self._named[name] = set(codec.frozen_in(stored))
            with self._checkpoints.create(name) as file:
                format.write(file, stored)
        alike = (other for other in names if _NAME.fullmatch(other) and (AFTER_NAN in other) == (AFTER_NAN in name))
        older = sorted((other for other in alike if _position(other) < position), key=_position)
        kept = self._to_keep(older, checkpoint)
        for other in older:
            if other not in kept:
                self._checkpoints.remove(other)
        if not any(other.endswith(VOID) for other in names):  # A void checkpoint may name any frozen array.
            self._prune_frozen({name, *filter(_NAME.fullmatch, names)} - (set(older) - kept))

    def _to_keep(self, older: list[str], newest: Tree) -> set[str]:
        starts = [0, *(record["progress"]["step"] for record in newest["journal"]["records"]), newest["step"]]

        def step(name: str) -> int:
            """Estimates a checkpoint's step from its name. Not every iteration is a step."""
            _, call, iteration = _position(name)
            first, last = (starts[min(index, len(starts) - 1)] for index in (call, call + 1))
            return int(min(first + iteration, last))

        before = ([name for name in older if _position(name) <= tuple(pin)] for pin in self._pins())
        kept = {*older[-1:], *(names[-1] for names in before if names)}
        return kept.union(thinned({name: step(name) for name in older[:-1]}, self.storage.keep - 2, newest["step"]))

    def is_void(self, name: str) -> bool:
        return is_void(name, self.storage.rollbacks)

    def discard(self, rollbacks: Sequence[Rollback], spare_newest: bool = False) -> list[str]:
        """Removes the checkpoints that these rollbacks make void, and returns the names that are left.

        With `spare_newest`, the newest of them is renamed and not removed. Without any rollback it returns no names.
        """
        names = self._checkpoints.names() if rollbacks else []
        void = sorted((name for name in names if is_void(name, rollbacks)), key=_position)
        for name in void[: -1 if spare_newest else None]:
            self._checkpoints.remove(name)
        if void and spare_newest:  # This comes last, so that workers that do it at once spare the same one.
            self._checkpoints.rename(void[-1], void[-1] + VOID)
        return [name for name in names if name not in void]

    def _prune_frozen(self, checkpoints: set[str]) -> None:
        """Removes unused frozen arrays, but only once all checkpoints are this worker's. Another's may name any."""
        if checkpoints <= self._named.keys():
            known, self._named = self._named, {name: self._named[name] for name in checkpoints}
            for array in set().union(*known.values()).difference(*self._named.values()):
                self._frozen.remove(array)

    def origin(self) -> Folder | None:
        """Returns the folder to resume from: this job's own, or that of the latest earlier job with a checkpoint."""
        if checkpoint_names(self._checkpoints, self.is_void):
            return self.folder
        return latest_job_with_a_checkpoint(self.storage)


def latest_job_with_a_checkpoint(storage: Storage) -> Folder | None:
    """Returns the folder from which a new job of this name resumes, if it does."""
    if storage.earlier and storage.resume != "Never":
        parent = Folder(storage.earlier)
        for name in newest_jobs_first(parent):
            try:
                if checkpoint_names(parent / name / "checkpoints"):
                    return parent / name
            except OSError as error:
                # A stray folder that cannot be read, such as lost+found, is passed over.
                if _JOB_FOLDER.fullmatch(name) or outages.may_pass(error):
                    raise
    return None


def newest_jobs_first(parent: Folder) -> list[str]:
    """Returns the names of the job folders, newest first, followed by any other names in `parent`."""
    return sorted(parent.names(), key=lambda name: (bool(_JOB_FOLDER.fullmatch(name)), name), reverse=True)


def name_of(checkpoint: Tree, worker: int) -> str:
    """Returns a checkpoint's file name.

    The worker is in the name, and only older positions are pruned, so a former chief that wakes up can harm nothing.
    """
    generation, call, iteration = position_of(checkpoint)
    kind = AFTER_NAN if checkpoint.get("non_finite_step") and not weights.are_finite(checkpoint) else ""
    name = f"call-{call:06d}-tick-{iteration:012d}-worker-{worker}{kind}{SUFFIX}"
    return f"generation-{generation:04d}-{name}" if generation else name


def damage_of(folder: Folder, name: str) -> str | None:
    """Returns why a checkpoint would not open, or None. It reads the whole file, but keeps none of it in memory."""
    try:
        with folder.open(name) as file:
            outline = format.read_outline(file, checks_all=True)
    except (FileNotFoundError, format.Corrupt) as error:
        return str(error)
    is_whole = all(map(FrozenFiles(folder).is_whole, codec.frozen_in(outline)))
    return None if is_whole else "a file that it names in frozen/ is missing or damaged"


def position_of(checkpoint: Tree) -> tuple[int, int, int]:
    """Returns the generation, call and iteration, by which checkpoints are ordered.

    A changed script may go back to an earlier call, which starts a new generation.
    """
    return checkpoint.get("generation", 0), checkpoint["call"], checkpoint["tick"]


def checkpoint_names(folder: Folder, is_void: Callable[[str], bool] | None = None) -> list[str]:
    """Returns the names of the checkpoints in a folder, newest first."""
    names = (name for name in folder.names() if _NAME.fullmatch(name) and not (is_void and is_void(name)))
    return sorted(names, key=_position, reverse=True)


def read_newest(
    folder: Folder,
    warn: Callable[[str], None],
    among: Sequence[str] = (),
    is_void: Callable[[str], bool] | None = None,
    spares_frozen: bool = False,
) -> Tree:
    """Returns the newest checkpoint that is whole, choosing from the names in `among` if there are any.

    With `spares_frozen`, a damaged file of frozen weights is no obstacle, and its array stays a name.
    """
    damaged: list[str] = []
    incomplete = False
    for name in among or checkpoint_names(folder, is_void):
        try:
            with folder.open(name) as file:
                data = file.read()
        except FileNotFoundError:
            if among or name in checkpoint_names(folder):
                raise
            # A chief has written newer ones meanwhile, and pruned this.
            return read_newest(folder, warn, is_void=is_void, spares_frozen=spares_frozen)
        try:
            checkpoint = FrozenFiles(folder).get(format.read(data), spares_frozen)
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
    return tuple(map(int, match.groups("0")[:3])) if match else ()


def is_void(name: str, rollbacks: Sequence[Rollback]) -> bool:
    """Tells whether a worker from before one of these rollbacks wrote this checkpoint, past the rollback's position."""
    match = _NAME.fullmatch(name)
    return any(
        match and int(match[4]) < each.first_worker and _position(name) > tuple(each.position) for each in rollbacks
    )
