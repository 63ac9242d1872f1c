"""A member's side of a newcomer's catching up: a snapshot of the state, and the result of every exchange since."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.posts import Posts
from virtualflow.core.group.results import Result, copy_of, to_message
from virtualflow.core.group.spare_memory import SpareMemory
from virtualflow.core.host.clock import Clock
from virtualflow.core.protocol.message import Message
from virtualflow.core.protocol.peer_messages import (
    AskExchanges,
    AskSnapshot,
    AskSpareMemory,
    CallState,
    Exchanged,
    Exchanges,
    NoCatchUpLog,
    Posted,
    PostKey,
)
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Overlap, Summands, Total

LEAST_ROOM_BYTES = 256 << 20
ROOM_IN_STATES = 2
"""The results that newcomers have yet to fetch may take this many times the state's size. Then they are dropped."""
ANSWER_BYTES = 16 << 20
FORGET_SECONDS = 120

_DROPPED = NoCatchUpLog(cause="it has fallen too far behind, or the group has changed or ended its call")

Place = tuple[int, int]
"""An iteration, and the index of an exchange in it."""


class CatchUpLog:
    """What newcomers have yet to fetch. The script's thread fills it, and the RPC server's thread answers from it."""

    def __init__(self, executor: Executor, clock: Clock, posts: Posts, spare_memory: SpareMemory) -> None:
        self.is_in_use = False
        """Whether any newcomer needed the last iteration."""
        self.state_bytes = 0
        """The size of the last snapshot."""
        self._spare_memory = spare_memory
        self._posts = posts
        self._executor = executor
        self._clock = clock
        self._lock = clock.condition()
        self._call: int | None = None
        """The call in which this worker is training, if a newcomer could replay its group's iterations."""
        self._waiting: dict[int, int] = {}
        """The newcomers that want a snapshot, each with the earliest iteration at which to take it."""
        self._copying: set[int] = set()
        self._places: dict[int, Place] = {}
        """The place of the next exchange that each newcomer needs."""
        self._heard: dict[int, float] = {}
        self._snapshot: CallState | None = None
        self._log: dict[Place, tuple[Exchanged, int]] = {}
        posts.server.route(AskSpareMemory, self._answer_spare_memory)
        posts.server.route(AskSnapshot, self._answer_snapshot)
        posts.server.route(AskExchanges, self._answer_exchanges)

    @contextlib.contextmanager
    def recording(self, call: Call, group: Group, can_be_replayed: bool) -> Iterator[Group]:
        """Surrounds an iteration. If that breaks off, the log is dropped, since its results may not be the last."""
        self._call = call.index if can_be_replayed else None
        self._spare_memory.between_iterations()
        if self._waiting or self._places:
            self._prepare(call)
        self.is_in_use = bool(self._places)
        try:
            yield _Recorded(group, call, self._note, self._executor) if self.is_in_use else group
        except BaseException:
            self.drop()
            raise

    def drop(self, newcomers: Sequence[int] | None = None) -> None:
        """Forgets these newcomers, or by default all. They fall back to a copy for which the group pauses."""
        with self._lock:
            for newcomer in list(self._heard) if newcomers is None else newcomers:
                for known in (self._waiting, self._places, self._heard):
                    known.pop(newcomer, None)
                self._copying.discard(newcomer)
            self._call = None if newcomers is None else self._call
            self._prune()
        self._posts.server.refresh()

    def _answer_spare_memory(self, question: AskSpareMemory) -> Message:
        if self._call is not None:
            self._spare_memory.want(question.sizes)
        return Posted(value=None)

    def _answer_snapshot(self, question: AskSnapshot) -> Message | None:
        newcomer = question.newcomer
        if question.numerics != self._executor.backend.numerics():
            return NoCatchUpLog(cause="it computes other bits than the group")
        with self._lock:
            if question.call != self._call:
                cause = "the group is not training in this call, or its workers' releases or bits differ"
                return NoCatchUpLog(cause=cause)
            self._heard[newcomer] = self._clock.now()
            if newcomer in self._copying and self._snapshot:
                return Posted(value=self._snapshot.iteration)
            self._waiting[newcomer] = question.iteration
            return None

    def _answer_exchanges(self, question: AskExchanges) -> Message | None:
        newcomer = question.newcomer
        with self._lock:
            if newcomer not in self._places or question.since < self._places[newcomer]:
                return _DROPPED
            self._places[newcomer], self._heard[newcomer] = question.since, self._clock.now()
            self._copying.discard(newcomer)
            self._prune()
            ready, size = [entry for place, entry in self._log.items() if place >= question.since], 0
        for count, (_, length) in enumerate(ready, 1):
            if (size := size + length) >= ANSWER_BYTES or count == len(ready):
                return Exchanges(results=[result for result, _ in ready[:count]], more=len(ready) - count)
        return None

    def _prepare(self, call: Call) -> None:
        if self._call is None:
            return self.drop()
        now = self._clock.now()
        if silent := [newcomer for newcomer, heard in list(self._heard.items()) if now - heard > FORGET_SECONDS]:
            self.drop(silent)
        due = [newcomer for newcomer, iteration in list(self._waiting.items()) if iteration <= call.iteration]
        if not due:
            return
        # One snapshot at a time: a second newcomer takes the first one's, while that is still being fetched.
        snapshot = self._snapshot or call.save()
        with self._lock:
            if snapshot is not self._snapshot and snapshot.iteration != call.iteration:
                return  # It has been let go of meanwhile, and so have the exchanges after it.
            self._snapshot = snapshot
            self._posts.publish_state(PostKey("snapshot", 0, call.index, snapshot.iteration), snapshot)
            self.state_bytes = codec.size(snapshot.to_tree())
            for newcomer in due:
                del self._waiting[newcomer]
                self._copying.add(newcomer)
                self._places[newcomer] = snapshot.iteration, 0
        self._posts.server.refresh()

    def _note(self, result: Exchanged) -> None:
        with self._lock:
            self._log[result.iteration, result.index] = result, codec.size(result.value)
            room = max(LEAST_ROOM_BYTES, ROOM_IN_STATES * self.state_bytes)
            is_full = sum(size for _, size in self._log.values()) > room
            slowest = [newcomer for newcomer, place in self._places.items() if place == min(self._places.values())]
        self.drop(slowest if is_full else [])

    def _prune(self) -> None:
        first = min(self._places.values(), default=None)
        self._log = {place: entry for place, entry in self._log.items() if first and place >= first}
        if self._snapshot and not self._copying:
            self._snapshot = None
            self._posts.withdraw("snapshot")


class _Recorded(GroupWrapper):
    """A group whose exchanges' results are also given to `note`."""

    def __init__(self, group: Group, call: Call, note: Callable[[Exchanged], None], executor: Executor) -> None:
        super().__init__(group)
        self._call, self._note, self._executor = call, note, executor
        self._count = 0

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        total = self.inner.sum(compute, words, overlap)
        self._keep(total)
        return total

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        results = self.inner.gather(compute)
        self._keep(results)
        return results

    def _keep(self, result: Result) -> None:
        kept = result if self._call.can_rewind else copy_of(result, self._executor)
        self._note(to_message(kept, self._call.iteration, self._count, self.size, self._executor))
        self._count += 1
