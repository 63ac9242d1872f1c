"""A group of several workers, as one of them sees it."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.comm.connector import Connection
from virtualflow.core.errors import EngineError, out_of_step
from virtualflow.core.executor import Executor
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.host.stopwatch import Stopwatch
from virtualflow.core.mapping.balancer import Balancer
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.protocol.control_words import ControlWords
from virtualflow.core.task import MAX_WORD, NO_OVERLAP, Interrupted, Overlap, Summands, Total
from virtualflow_api.messages import Membership


class ConnectedGroup:
    """A group whose exchanges go through an engine, and carry the control words."""

    def __init__(
        self,
        membership: Membership,
        mapping: Mapping,
        connection: Connection,
        executor: Executor,
        clock: Clock,
        machine: StateMachine,
        reporter: Reporter,
    ) -> None:
        self.size = len(membership.members)
        self.rank = membership.member_ids.index(machine.life.worker)
        self.chief_rank = membership.member_ids.index(membership.chief or 0)
        self.engine = connection.engine
        self.superseded = False
        """Whether every member has been sent a newer membership. All of them learn this in the same exchange."""
        self.balancer = Balancer(mapping, self.rank, executor.count, executor.exact)
        self._number = membership.number
        self._virtual_nodes = mapping.virtual_nodes
        self._connection = connection
        self._executor = executor
        self._clock = clock
        self._machine = machine
        self._reporter = reporter
        self._offering = threading.Lock()
        self._broken_by: str | None = None
        self._place: Callable[[], Sequence[int]] | None = None
        self._adopt_mapping()

    def check(self) -> None:
        self._reporter.start_timer("waiting_seconds")
        self._exchange.check()
        self._reporter.start_timer("busy_seconds")

    def rebalance(self) -> bool:
        """Reviews the mapping, and returns whether it has changed. All members call this after the same iteration."""
        if moved := self.balancer.review():
            self._adopt_mapping()
        return moved

    @contextlib.contextmanager
    def comparing(self, place: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Makes each exchange raise `FatalError` unless all members make the same kind, at the same `place()`.

        A member that wants only words gets them whatever the others send. So it notices while they still wait for sums.
        """
        self._place = place
        try:
            yield
        finally:
            self._place = None

    @property
    def is_broken(self) -> bool:
        return self._broken_by is not None

    def break_off(self, cause: str) -> None:
        """Makes all later exchanges fail at once, for a member that goes on with its iteration after one has failed."""
        self._broken_by = cause

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        self._require_whole()
        failures: list[BaseException] = []

        def offer(block: int, vectors: dict[int, Any]) -> None:
            with self._offering:
                try:
                    if not failures:
                        with self._exchanging():
                            self._exchange.offer(overlap, block, vectors)
                except BaseException as failure:  # It cannot pass through the framework's graph.
                    failures.append(failure)

        with self.stopwatch.timing("compute"):
            early = offer if overlap.buckets and self._exchange.wants_offers else None
            partials = self._executor.sums(compute, self.nodes, self._virtual_nodes, early, overlap.in_place)
            self._executor.finish()
        if failures:
            raise failures.pop()
        with self._exchanging():
            sums, packed = self._exchange.sum(partials, self._control_words("sum", words), overlap)
        return Total(sums, self._hear(packed))

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        self._require_whole()
        return [result for member in self.share(self._executor.map(compute, self.nodes)) for result in member]

    def share(self, value: Tree) -> list[Tree]:
        """Returns each member's value."""
        data = codec.to_bytes(value)
        longest = max(self.poll(len(data)))
        with self._exchanging():
            shared = self._exchange.share(data, longest)
        return [codec.from_bytes(bytearray(member)) for member in shared]

    def poll(self, number: int) -> list[int]:
        """Returns each member's number, which may have 47 bits."""
        self._require_whole()
        with self._exchanging():
            packed = self._exchange.share_words(self._control_words("poll", divmod(number, MAX_WORD)))
        return [high * MAX_WORD + low for high, low in self._hear(packed)]

    def _require_whole(self) -> None:
        if self._broken_by is not None:
            raise Interrupted(self._broken_by)

    def _adopt_mapping(self) -> None:
        self.stopwatch = Stopwatch(self._clock)
        self.nodes = self.balancer.mapping.nodes(self.rank)
        self._exchange = self._connection.exchange(self.balancer.mapping, self.rank, self._reporter.restart_wait)

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        self._reporter.start_timer("waiting_seconds")
        try:
            with self.stopwatch.timing("exchange"):
                yield
        except EngineError as error:
            raise Interrupted(str(error)) from None
        self._reporter.start_timer("busy_seconds")

    def _control_words(self, kind: str, words: Sequence[int]) -> list[int]:
        if self._place:
            words = [zlib.crc32(f"{kind} {list(self._place())}".encode()) & MAX_WORD, *words]
        return ControlWords(self._machine.life.newest.number > self._number, self.balancer.posted, words).pack()

    def _hear(self, packed: list[list[int]]) -> list[list[int]]:
        """Acts on all members' control words, and returns the words of their tasks."""
        members = [ControlWords.unpack(member) for member in packed]
        if self._place and len({tuple(member.task[:1]) for member in members}) > 1:
            raise out_of_step("The workers are at different places in the script's loop")
        # It takes everyone's word, so that no member stops to wait for a membership that it was never sent.
        self.superseded = all(member.has_newer_membership for member in members)
        self.balancer.hear([member.timing for member in members])
        return [list(member.task[1:] if self._place else member.task) for member in members]
