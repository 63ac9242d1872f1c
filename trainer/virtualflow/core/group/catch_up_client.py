"""A newcomer that catches up while its group trains on.

It copies a snapshot of the state from a few members, and then runs the iterations since, with the group's recorded
results in place of virtual nodes and exchanges. Equal bits make that exact. Whatever goes wrong, it only falls back to
the copy for which the group pauses.

A script that owns its loop shows what a virtual node computes only by running the loop's body. So its newcomers catch
up whatever the state's size, and warm up on one node in the first step that they replay.
"""

import contextlib
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.peer_client import PeerClient, Wait
from virtualflow.core.group.peer_poll import PeerPoll
from virtualflow.core.group.posts import Posts
from virtualflow.core.group.spare_memory import SpareMemory, large_sizes
from virtualflow.core.group.unbroken_group import UnbrokenGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol.peer_messages import (
    CATCH_UP_ANSWER,
    AskExchanges,
    AskSnapshot,
    AskSpareMemory,
    Exchanged,
    Handshake,
    NoCatchUpLog,
    PostKey,
    Question,
)
from virtualflow.core.task import NO_OVERLAP, Group, Interrupted, Overlap, Summands, Total
from virtualflow_api.messages import CATCHING_UP, Membership, Peer, State

log = logging.getLogger(__name__)

MAX_SOURCES = 4
LEAD_SECONDS = 0.05
"""The members get this long to hear of the iteration at which they should all take a snapshot."""
LONG_SECONDS = 15
"""After this, the job's status explains the wait."""
TIMEOUT_SECONDS = 10
TIMEOUT_STEPS = 3
GAINLESS_ANSWERS = 20
"""After so many answers in which the gap has not narrowed, it never will."""
_NAMED = "a membership names this worker"


@dataclass
class CatchUpClient:
    """Copies a snapshot, and replays the members' catch-up log from there."""

    executor: Executor
    clock: Clock
    machine: StateMachine
    peers: PeerClient
    poll: PeerPoll
    posts: Posts
    reporter: Reporter
    solo_group: Callable[[], Group]
    spare_memory: SpareMemory

    def __post_init__(self) -> None:
        self._sources: list[Peer] = []
        self._results: deque[Exchanged] = deque()
        self._next = 0, 0
        self._behind = 0
        """How many further results the last source had, besides those that it sent."""
        self._timeout: float = TIMEOUT_SECONDS
        self._began = math.inf
        self._is_warm = True
        self._was_refused = False
        self.has_skipped_chief_code = False
        """Whether its last iteration had chief-only code, which the group's chief may not have lived to finish."""

    def note_chief_code(self) -> None:
        self.has_skipped_chief_code = True

    def announce(self, call: Call) -> None:
        """Is called before the call is prepared, so that the members can touch memory for a snapshot meanwhile."""
        if self.executor.backend.take_pool_headroom and self._is_worth_it(call):
            self.spare_memory.touch_buffers()
            with contextlib.suppress(Interrupted):
                self._ask(self._choose_sources(), AskSpareMemory(sizes=large_sizes(call.save().parts)))

    def catch_up(self, call: Call) -> Iterations[None]:
        """Returns when it is at most one iteration behind the group, has given up, or a pause would be as short."""
        self._sources = []
        if not self._is_worth_it(call):
            return
        self._is_warm, self._was_refused = call.can_rewind, False
        yield from self._follow(call)
        if self._was_refused and self._is_warm and not (call.can_rewind or call.task.done):
            yield from self._follow(call)  # Warming up may take longer than the members keep their results.

    def _is_worth_it(self, call: Call) -> bool:
        life = self.machine.life
        if life.reported != State.STARTING or call.trained_model is None or not life.newest.members:
            return False
        return not call.can_rewind or codec.size(call.save().to_tree()) >= self.executor.backend.catch_up_bytes

    def _choose_sources(self) -> list[Peer]:
        life = self.machine.life
        members = life.newest.members
        first = life.worker * MAX_SOURCES % max(len(members), 1)  # So that several newcomers spread over the members.
        return (members[first:] + members[:first])[:MAX_SOURCES]

    def _follow(self, call: Call) -> Iterations[None]:
        try:
            self._copy(call)
            least, gainless = math.inf, 0
            while self._sources and not call.task.done and gainless < GAINLESS_ANSWERS:
                self._fetch()
                least, gainless = min(least, gap := self._behind + len(self._results)), (gainless + 1) * (gap >= least)
                is_close = self._is_warm and not self._behind and self._results[-1].iteration == call.iteration
                while self._results:
                    yield from self._iteration(call)
                if is_close:
                    return
            if gainless == GAINLESS_ANSWERS:
                raise Interrupted("it does not gain on the group")
        except Interrupted as cause:
            self._give_up(cause)

    def keep_up(self, call: Call) -> Iterations[None]:
        """Runs each iteration after the group, until a membership names this worker."""
        try:
            while self._sources and not call.task.done and not self.machine.life.has_new_role:
                if not self._results:
                    self._fetch(until_named=True)
                yield from self._iteration(call)
        except Interrupted as cause:
            if str(cause) != _NAMED:
                self._give_up(cause)

    def arrive(self, call: Call, membership: Membership) -> Iterations[bool]:
        """Runs the last iterations before the group stopped for it. Returns whether it then has a member's state."""
        self._sources = [source for source in self._sources if source in membership.peers]
        if not self._sources:
            self.stop()
            return False
        try:
            [handshake] = self.posts.fetch(self._sources[:1], PostKey("handshake", membership.number, call.index))
            iteration = Handshake.model_validate(handshake).iteration if handshake else -1
            del self._sources[1:]
            while call.iteration < iteration:
                yield from self._iteration(call)
            if call.iteration != iteration:
                raise Interrupted("the group has gone back")
            self.has_skipped_chief_code = False
            log.info(f"caught up with the group at step {call.progress.step}, while it trained on")
            return True
        except Interrupted as cause:
            self._give_up(cause)
            return False
        finally:
            self.stop()

    def stop(self) -> None:
        if self._began < math.inf:
            self.reporter.withdraw(CATCHING_UP)
        self._sources, self._began = [], math.inf
        self._results.clear()

    def _give_up(self, cause: Interrupted) -> None:
        log.info(f"no longer following, and will get the state on joining: {str(cause) or 'the group has changed'}")
        self.stop()

    def _copy(self, call: Call) -> None:
        status, me = self.poll.poll(), self.machine.life.worker
        if not (status and status.call and status.call.index == call.index):
            return
        self._sources = self._choose_sources()
        if not self._sources:
            return
        log.info("copying the state and catching up, while the group trains on")
        self._began = self.clock.now()
        step = max((timing.step_seconds for timing in status.timings), default=0)
        self._timeout = max(TIMEOUT_SECONDS, TIMEOUT_STEPS * step)
        iteration = status.call.iteration + 1 + (int(LEAD_SECONDS / step) if step and len(self._sources) > 1 else 0)
        asked = AskSnapshot(
            newcomer=me, call=call.index, iteration=iteration, numerics=self.executor.backend.numerics()
        )
        iterations = [answer.value for answer in self._ask(self._sources, asked)]
        [(iteration, _)] = Counter(iterations).most_common(1)
        self._sources = [source for source, its in zip(self._sources, iterations, strict=True) if its == iteration]
        key = PostKey("snapshot", 0, call.index, iteration)
        call.load(self.posts.fetch_state(call, self._sources, key, self._wait_for(self._sources)))
        self._next = call.iteration, 0

    def _iteration(self, call: Call) -> Iterations[None]:
        if not self._results:
            self._fetch()
        warms_up = not self._is_warm and call.task.trains_next
        group = _Replay(self._results[0].size, call.iteration, self._take, self.executor, warms_up)
        unbroken = None if call.can_rewind else UnbrokenGroup(group, lambda cause: self.solo_group())
        call.begin(group)
        self.has_skipped_chief_code = False
        try:
            yield unbroken or group
        except Exception as error:
            if call.task.stop_for(error):  # If the members have raised it too, their record will say so.
                raise Interrupted(f"the script's code has raised {type(error).__name__}") from error
            raise
        call.iteration += 1
        call.observe()
        self._is_warm |= group.has_warmed_up
        if unbroken and unbroken.cause is not None:
            raise unbroken.cause

    def _take(self) -> Exchanged:
        if not self._results:
            self._fetch()
        return self._results.popleft()

    def _fetch(self, until_named: bool = False) -> None:
        self._sources.append(self._sources.pop(0))
        asked = AskExchanges(newcomer=self.machine.life.worker, since=self._next)
        [answer] = self._ask(self._sources[:1], asked, until_named)
        self._results += answer.results
        self._behind, self._next = answer.more, (answer.results[-1].iteration, answer.results[-1].index + 1)

    def _wait_for(self, sources: Sequence[Peer], until_named: bool = False) -> Wait:
        has_begun = False

        def on_data() -> None:
            nonlocal has_begun
            has_begun = True
            if self.clock.now() - self._began > LONG_SECONDS:
                me = self.machine.life.worker
                self.reporter.warn(CATCHING_UP, f"Worker {me} is fetching the state, while the group trains on.")

        def cause_to_stop() -> str | None:
            life = self.machine.life
            if until_named and life.has_new_role and not has_begun:
                return _NAMED
            # A leaving worker still answers for the iterations that it has run, but runs no more.
            present = life.newest.peers if life.has_new_role else life.newest.members
            has_left = any(source not in present for source in sources)
            return "a member that it followed has left" if life.must_stop or has_left else None

        return Wait(self._timeout, cause_to_stop, on_data)

    def _ask(self, sources: Sequence[Peer], question: Question, until_named: bool = False) -> list[Tree]:
        received = self.peers.ask(sources, question, self._wait_for(sources, until_named))
        answers = [CATCH_UP_ANSWER.validate_python(answer) for answer in received]
        if refusals := [answer for answer in answers if isinstance(answer, NoCatchUpLog)]:
            self._was_refused = True
            raise Interrupted(refusals[0].cause)
        return answers


class _Replay:
    """A group in which this worker has no virtual node and no say. If it `warms_up`, it runs one for each sum."""

    rank = -1
    chief_rank = 0
    nodes = range(0)

    def __init__(
        self, size: int, iteration: int, take: Callable[[], Exchanged], executor: Executor, warms_up: bool
    ) -> None:
        self.size = size
        self.has_warmed_up = False
        self._warms_up = warms_up
        self._iteration, self._take, self._executor = iteration, take, executor
        self._count = 0

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        result = self._next()
        if result.words is None or all(list(words) != said[: len(words)] for said in result.words):
            raise Interrupted("it would have told the group something that no member did")
        if self._warms_up:
            self._executor.warm(lambda: compute(0))
            self.has_warmed_up = True
        return Total(self._executor.from_tree(result.value), result.words)

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        if (result := self._next()).words is not None:
            raise Interrupted("it makes other exchanges than the group did")
        return list(result.value)

    def _next(self) -> Exchanged:
        result, self._count = self._take(), self._count + 1
        if (result.iteration, result.index) != (self._iteration, self._count - 1):
            raise Interrupted("it makes other exchanges than the group did")
        return result
