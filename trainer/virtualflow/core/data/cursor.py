"""The data position: how far a call has read its data, and how a worker that joins later gets to the same place."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping

from virtualflow.core.codec import Tree
from virtualflow.core.data.indexed import Indexed
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.source import Batch, Moment, Source
from virtualflow.core.streams import globals_kept

_NO_NODES = range(0)

Pass = tuple[str, int, int]
"""One pass over a source: the source's role, the index of the pass, and how many of its batches were read."""


class DataCursor:
    """Reads a call's sources, and keeps the position in each as a part of the training state.

    A source is named by its role, such as train, test or predict. Each step calls `read`, which may be repeated if the
    step fails, and then `consume`. All cursors of a script share one `skipped`. `warn` takes a reason and a message.
    """

    def __init__(
        self, sources: Mapping[str, Source], skipped: "SkippedCalls", warn: Callable[[str, str], None]
    ) -> None:
        self.sources = sources
        self._skipped = skipped
        self._warn = warn
        self._at = {role: (0, 0) for role in sources}
        self._ended: tuple[Pass, ...] = ()
        """The finished passes of the sources that have state, in the order in which they ended."""
        self._states = {role: source.state for role, source in sources.items() if source.state}
        self._reached: dict[str, tuple[int, int]] = {}
        self._loaded: Tree = None
        """A position that the sources have yet to be brought to."""
        self._has_warned = False

    def save(self, moment: Moment = "copy") -> Tree:
        if self._loaded and moment == "iteration":
            loaded = self._loaded.get("marks", {})
            positions = {
                role: {"obstacle": None} if "index" in position else position for role, position in loaded.items()
            }
        else:
            self.arrive()
            positions = {role: state.save_position(moment) for role, state in self._states.items()}
            for replayed, role in itertools.permutations(self._states, 2):
                is_tied = self._states[replayed].shared & self._states[role].shared
                if is_tied and positions[replayed]["obstacle"] and "turn" not in positions[replayed]:
                    positions[role] = positions[replayed]
        return {"at": dict(self._at), "ended": self._ended, "marks": positions}

    def load(self, saved: Tree) -> None:
        self._at = dict(saved["at"])
        self._ended = tuple(saved["ended"])
        self._loaded = saved

    def arrive(self) -> None:
        """Brings the sources to the position that was loaded. `load` does not, because a finished call never reads."""
        saved, self._loaded = self._loaded, None
        if saved:
            with globals_kept():
                self.go_to(saved, self._states)

    def position(self, role: str) -> tuple[int, int]:
        """Returns the index of the present pass, and that of the next batch within it."""
        return self._at[role]

    def read(self, role: str, nodes: range) -> Batch:
        """Returns the batch at the present position, without moving past it."""
        self.arrive()
        pass_index, index = self._at[role]
        self._reached[role] = pass_index, index + 1
        return self.sources[role].read(pass_index, index, nodes)

    def peek(self, role: str, most: int) -> Leaves | None:
        """Returns the next batches along a new first axis, or None if reading them would change the source."""
        source = self.sources[role]
        return source.read_many(*self._at[role], most) if isinstance(source, Indexed) else None

    def skip(self, role: str, count: int) -> None:
        """Moves past batches that `peek` has returned."""
        pass_index, index = self._at[role]
        self._at[role] = self._reached[role] = pass_index, index + count

    def consume(self, role: str) -> bool:
        """Moves past the batch just read, and returns whether it was the last of its pass."""
        pass_index, index = self._at[role]
        ended = self.sources[role].ends_after(index)
        self._at[role] = pass_index, index + 1
        if ended:
            self.restart(role)
        return ended

    def restart(self, role: str) -> None:
        """Moves to the start of a new pass, unless nothing has been read of the present one."""
        pass_index, index = self._at[role]
        if index:
            self._at[role] = pass_index + 1, 0
            if role in self._states:
                self._ended += ((role, pass_index, index),)

    def catch_up(self, ahead: Callable[[], Tree]) -> None:
        """Replays what must be replayed while the group trains on, for as long as the gap narrows.

        `ahead` returns the group's latest data position, or None.
        """
        gap = math.inf
        while self._states and (saved := ahead()) is not None:
            positions = saved.get("marks", {})
            roles = [role for role in self._states if role not in positions or positions[role].get("obstacle")]
            if not 0 < (batches := self.go_to(saved, roles)) < gap:
                return
            gap = batches

    def close(self, final: Tree = None) -> None:
        """Closes the sources. `final` is the position at which the job stopped reading them.

        A newcomer that skipped the call has not got there, and leaves that to `SkippedCalls`.
        """
        if final is not None and (behind := [role for role in self._states if self._unread(final, role)]):
            self._skipped.add(self, final)
            is_long = any(self._states[role].needs_first_pass and self.sources[role].endless for role in behind)
            if not is_long and all("turn" in final.get("marks", {}).get(role, {}) for role in behind):
                # Restoring the position later would undo whatever the script reads after this call.
                self._skipped.catch_up()
            return
        for source in self.sources.values():
            source.close()

    def go_to(self, saved: Tree, roles: Collection[str]) -> int:
        """Brings these sources to a position, by restoring state and by replay.

        Returns how many batches it replayed.
        """
        positions = {role: saved.get("marks", {}).get(role, {}) for role in roles if self._unread(saved, role)}
        jumping = sorted(
            (role for role in positions if "turn" in positions[role]), key=lambda role: positions[role]["order"]
        )
        # Two sources may share a shuffle, so these are read in the order in which the job read them.
        replayed = [each for each in _passes(saved) if each[0] in positions and each[0] not in jumping]
        batches = self._replay(replayed, positions)
        for role in jumping:
            position, state = positions[role], self._states[role]
            if state.needs_first_pass and (position["turn"] or "index" in position):
                batches += self._replay([each for each in self._unread(saved, role) if each[1] == 0], positions)
            # A position may not fit because it holds file names that only another worker has, for instance.
            unfit = {"obstacle": "the saved state of its iterator does not fit this worker's data"}
            for each in filter(None, [position, position.get("start")]):
                if state.go_to(each):
                    reached = each["turn"], each.get("index", -1) + 1
                    self._reached[role] = max(self._reached.get(role, (0, 0)), reached)
                    break
                positions[role] = unfit
            batches += self._replay(self._unread(saved, role), positions)
        return batches

    def _unread(self, saved: Tree, role: str) -> list[Pass]:
        return [each for each in _passes(saved) if each[0] == role and self._left_of(*each)]

    def _left_of(self, role: str, pass_index: int, length: int) -> int:
        reached_pass, reached = self._reached.get(role, (0, 0))
        return 0 if pass_index < reached_pass else max(0, length - (reached if pass_index == reached_pass else 0))

    def _replay(self, passes: list[Pass], positions: Mapping[str, Tree]) -> int:
        passes = [each for each in passes if self._left_of(*each)]
        batches = sum(self._left_of(*each) for each in passes)
        if passes and not self._has_warned:
            self._has_warned = True
            role = passes[0][0]
            cause = positions[role].get("obstacle", "an earlier release saved no state of it")
            self._warn(
                "DataReplayed",
                f"This worker reads and discards {batches} batches to catch up with the job's {role} data: {cause}.",
            )
        for role, pass_index, length in passes:
            self._reached[role] = pass_index, length
            self.sources[role].read(pass_index, length - 1, _NO_NODES)
            self.sources[role].ends_after(length - 1)
        return batches


def _passes(saved: Tree) -> list[Pass]:
    return [*saved["ended"], *((role, *at) for role, at in saved["at"].items())]


class SkippedCalls:
    """The finished calls that this worker has skipped, and whose data it has not yet brought to where they ended.

    That can take long, and matters only if a later call reads data that shares their state. So it is put off till then.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[DataCursor, Tree]] = []

    def add(self, cursor: DataCursor, final: Tree) -> None:
        self._waiting.append((cursor, final))

    def catch_up(self) -> None:
        """Brings their data to where the job left it. Call it before opening a source that has state."""
        while self._waiting:
            cursor, final = self._waiting.pop(0)
            with globals_kept():
                cursor.go_to(final, [role for role, source in cursor.sources.items() if source.state])
                cursor.close()
