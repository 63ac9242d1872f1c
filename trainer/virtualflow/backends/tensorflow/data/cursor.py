"""How far a `vf` call has read its data, and how a worker that joins later gets to the same place.

A position is a turn, which counts the passes over a source, and the index of a batch in that turn.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Mapping

from virtualflow.backends.tensorflow.data.indexed import Indexed
from virtualflow.backends.tensorflow.step.batch import Batch, Leaves, Moment, Source
from virtualflow.backends.tensorflow.step.streams import globals_kept
from virtualflow.core import runtime
from virtualflow.core.codec import Tree

_NO_NODES = range(0)

Turn = tuple[str, int, int]
"""A role, a turn, and how many of its batches were read."""


class DataCursor:
    """The position in each source, as a part of the training state. A source's role is train, test or predict."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self._at = {role: (0, 0) for role in sources}
        self._ended: tuple[Turn, ...] = ()
        """Those of sources with a past, in the order in which they ended."""
        self._pasts = {role: source.past for role, source in sources.items() if source.past}
        self._reached: dict[str, tuple[int, int]] = {}
        self._loaded: Tree = None
        """A position that the sources have yet to be brought to."""
        self._has_warned = False

    def save(self, moment: Moment = "copy") -> Tree:
        if self._loaded and moment == "tick":
            loaded = self._loaded.get("marks", {})
            marks = {role: {"obstacle": None} if "index" in mark else mark for role, mark in loaded.items()}
        else:
            self.arrive()
            marks = {role: past.mark(moment) for role, past in self._pasts.items()}
            for replayed, role in itertools.permutations(self._pasts, 2):
                is_tied = self._pasts[replayed].shared & self._pasts[role].shared
                if is_tied and marks[replayed]["obstacle"] and "turn" not in marks[replayed]:
                    marks[role] = marks[replayed]
        return {"at": dict(self._at), "ended": self._ended, "marks": marks}

    def load(self, saved: Tree) -> None:
        self._at = dict(saved["at"])
        self._ended = tuple(saved["ended"])
        self._loaded = saved

    def arrive(self) -> None:
        """Brings the sources to the position that was loaded. `load` does not, since a finished call never reads."""
        saved, self._loaded = self._loaded, None
        if saved:
            with globals_kept():
                self.go_to(saved, self._pasts)

    def read(self, role: str, nodes: range) -> Batch:
        self.arrive()
        turn, index = self._at[role]
        self._reached[role] = turn, index + 1
        return self.sources[role].read(turn, index, nodes)

    def peek(self, role: str, most: int) -> Leaves | None:
        """The next batches along a new first axis, if reading them changes nothing. See `skip`."""
        source = self.sources[role]
        return source.read_many(*self._at[role], most) if isinstance(source, Indexed) else None

    def skip(self, role: str, count: int) -> None:
        turn, index = self._at[role]
        self._at[role] = self._reached[role] = turn, index + count

    def consume(self, role: str) -> bool:
        """Moves past the batch just read, and tells whether it was the last of its turn."""
        turn, index = self._at[role]
        ended = self.sources[role].ends_after(index)
        self._at[role] = turn, index + 1
        if ended:
            self.restart(role)
        return ended

    def restart(self, role: str) -> None:
        turn, index = self._at[role]
        if index:
            self._at[role] = turn + 1, 0
            if role in self._pasts:
                self._ended += ((role, turn, index),)

    def catch_up(self, ahead: Callable[[], Tree]) -> None:
        """Replays what must be replayed while the group trains on, for as long as the gap narrows."""
        gap = math.inf
        while self._pasts and (saved := ahead()) is not None:
            marks = saved.get("marks", {})
            roles = [role for role in self._pasts if role not in marks or marks[role].get("obstacle")]
            if not 0 < (batches := self.go_to(saved, roles)) < gap:
                return
            gap = batches

    def close(self, final: Tree = None) -> None:
        """`final` is where the job stopped reading. A newcomer that skipped the call replays only if it must."""
        if final is not None and (behind := [role for role in self._pasts if self._unread(final, role)]):
            _skipped().append((self, final))
            is_long = any(self._pasts[role].needs_first_turn and self.sources[role].endless for role in behind)
            if not is_long and all("turn" in final.get("marks", {}).get(role, {}) for role in behind):
                pass_skipped()  # Now, because a mark would undo whatever the script reads after this call.
            return
        for source in self.sources.values():
            source.close()

    def go_to(self, saved: Tree, roles: Collection[str]) -> int:
        """Brings these sources to a position, by their marks and by replay. Returns the batches that it replayed."""
        marks = {role: saved.get("marks", {}).get(role, {}) for role in roles if self._unread(saved, role)}
        jumping = sorted((role for role in marks if "turn" in marks[role]), key=lambda role: marks[role]["order"])
        # Two sources may share a shuffle, so these are read in the order in which the job read them.
        batches = self._replay([turn for turn in _turns(saved) if turn[0] in marks and turn[0] not in jumping], marks)
        for role in jumping:
            mark, past = marks[role], self._pasts[role]
            if past.needs_first_turn and (mark["turn"] or "index" in mark):
                batches += self._replay([turn for turn in self._unread(saved, role) if turn[1] == 0], marks)
            # Its file names may be another worker's own, for instance.
            unfit = {"obstacle": "the saved state of its iterator does not fit this worker's data"}
            for each in filter(None, [mark, mark.get("start")]):
                if past.go_to(each):
                    reached = each["turn"], each.get("index", -1) + 1
                    self._reached[role] = max(self._reached.get(role, (0, 0)), reached)
                    break
                marks[role] = unfit
            batches += self._replay(self._unread(saved, role), marks)
        return batches

    def _unread(self, saved: Tree, role: str) -> list[Turn]:
        return [turn for turn in _turns(saved) if turn[0] == role and self._left_of(*turn)]

    def _left_of(self, role: str, turn: int, length: int) -> int:
        reached_turn, reached = self._reached.get(role, (0, 0))
        return 0 if turn < reached_turn else max(0, length - (reached if turn == reached_turn else 0))

    def _replay(self, turns: list[Turn], marks: Mapping[str, Tree]) -> int:
        turns = [turn for turn in turns if self._left_of(*turn)]
        batches = sum(self._left_of(*turn) for turn in turns)
        if turns and not self._has_warned:
            self._has_warned = True
            role = turns[0][0]
            cause = marks[role].get("obstacle", "an earlier release saved no state of it")
            runtime.current().warn(
                "DataReplayed",
                f"This worker reads and discards {batches} batches to catch up with the job's {role} data: {cause}.",
            )
        for role, turn, length in turns:
            self._reached[role] = turn, length
            self.sources[role].read(turn, length - 1, _NO_NODES)
            self.sources[role].ends_after(length - 1)
        return batches


def _turns(saved: Tree) -> list[Turn]:
    return [*saved["ended"], *((role, *at) for role, at in saved["at"].items())]


_by_job: "weakref.WeakKeyDictionary[object, list[tuple[DataCursor, Tree]]]" = weakref.WeakKeyDictionary()


def _skipped() -> list[tuple[DataCursor, Tree]]:
    return _by_job.setdefault(runtime.current(), [])


def pass_skipped() -> None:
    """Takes finished calls' data to its end, before a new call opens a dataset that may share its past."""
    while _skipped():
        cursor, final = _skipped().pop(0)
        with globals_kept():
            cursor.go_to(final, [role for role, source in cursor.sources.items() if source.past])
            cursor.close()
