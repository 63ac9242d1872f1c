"""How far a `vf` call has read its data, and how a worker that joins later gets to the same place.

A position is a turn, which counts the passes over a source, and the index of a batch in that turn.
"""

import weakref
from collections.abc import Callable, Mapping

from virtualflow import runtime
from virtualflow.codec import Tree
from virtualflow.step.batch import Batch, Source
from virtualflow.step.streams import globals_kept

_NO_NODES = range(0)


class DataCursor:
    """The position in each source, as a part of the training state. A source's role is train, test or predict."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self._at = {role: (0, 0) for role in sources}
        self._ended: tuple[tuple[str, int, int], ...] = ()
        """The role, turn and length of each turn of a replayed source, in the order in which they ended."""
        self._reached: dict[str, tuple[int, int]] = {}
        self._behind = False

    def save(self) -> Tree:
        return {"at": dict(self._at), "ended": self._ended}

    def load(self, saved: Tree) -> None:
        self._at = dict(saved["at"])
        self._ended = tuple(saved["ended"])
        self._behind = True

    def read(self, role: str, nodes: range) -> Batch:
        if self._behind:
            self.replay_to(self.save())
            self._behind = False
        turn, index = self._at[role]
        self._reached[role] = turn, index + 1
        return self.sources[role].read(turn, index, nodes)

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
            if self.sources[role].replayed:
                self._ended += ((role, turn, index),)

    def replay_to(self, saved: Tree) -> None:
        """Reads what the group has read, since a shuffle or an augmentation may remember it."""
        for role, turn, length in self._unread(saved):
            self._reached[role] = turn, length
            self.sources[role].read(turn, length - 1, _NO_NODES)
            self.sources[role].ends_after(length - 1)

    def _unread(self, saved: Tree) -> list[tuple[str, int, int]]:
        return [
            (role, turn, length)
            for role, turn, length in [*saved["ended"], *((role, *at) for role, at in saved["at"].items())]
            if length and self.sources[role].replayed and (turn, length) > self._reached.get(role, (0, 0))
        ]

    def catch_up(self, ahead: Callable[[], Tree]) -> None:
        """Replays towards the group's position while the group trains on, for as long as the gap narrows."""
        if not any(source.replayed for source in self.sources.values()):
            return
        done, gap = 0, None
        while (saved := ahead()) is not None:
            batches = _batches(saved)
            if batches <= done or (gap is not None and batches - done >= gap):
                return
            if gap is None:
                _warn_of_replay(batches)
            self.replay_to(saved)
            done, gap = batches, batches - done

    def close(self, final: Tree = None) -> None:
        """`final` is where the job stopped reading. A newcomer that skipped the call goes there only if it must."""
        if final is not None and self._unread(final):
            _skipped().append((self, final))
            return
        for source in self.sources.values():
            source.close()


_by_job: "weakref.WeakKeyDictionary[object, list[tuple[DataCursor, Tree]]]" = weakref.WeakKeyDictionary()


def _skipped() -> list[tuple[DataCursor, Tree]]:
    return _by_job.setdefault(runtime.current(), [])


def replay_skipped() -> None:
    """Reads what finished calls have read, before a new call opens a dataset that may share their past."""
    while _skipped():
        cursor, final = _skipped().pop(0)
        _warn_of_replay(_batches(final))
        with globals_kept():
            cursor.replay_to(final)
            cursor.close()


def _batches(saved: Tree) -> int:
    return int(sum(length for *_, length in saved["ended"]) + sum(index for _, index in saved["at"].values()))


def _warn_of_replay(batches: int) -> None:
    runtime.current().warn(
        "DataReplayed",
        f"This worker reads and discards {batches} batches to reach the job's place in its data. "
        "With arrays or vf.Examples it would join at once, and read only its own share.",
    )
