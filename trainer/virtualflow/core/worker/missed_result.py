"""Fetching the result of an exchange that broke on this worker after it had ended on another.

The other has changed its state since, and cannot redo the exchange. Without its result, this worker would have to run
all the virtual nodes by itself. So in a loop of the script's own, each member keeps its last result until it has the
next, by when every member has the last too.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.group.peer_client import ASK_AGAIN_SECONDS, PeerClient, Wait
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.group.results import Result, copy_of, to_message
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.protocol.peer_messages import AskResult, Exchanged, KeptResult, Posted, Section
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Total
from virtualflow_api.messages import Membership

log = logging.getLogger(__name__)

LEAST_MEMBERS = 3
"""A smaller group keeps nothing. Keeping costs a copy in every step, and a pair's survivor is alone anyway."""


class _Kept(NamedTuple):
    section: Section
    result: Result
    size: int
    superseded: bool


@dataclass
class MissedResult:
    """Keeps this worker's last result for the other members, and fetches theirs."""

    machine: StateMachine
    server: PeerServer
    peers: PeerClient
    executor: Executor
    reporter: Reporter

    def __post_init__(self) -> None:
        self._kept: _Kept | None = None
        self._settled = Section(-1, 0, 0)
        """The section whose closing exchange was the last to end on this worker, with a result or without."""
        self._is_awaited = False
        self.server.route(AskResult, self._answer)

    def keep(self, section: Section, result: Result, group: ConnectedGroup) -> None:
        """Takes the result of the exchange that has ended this section."""
        self.drop()
        if group.size >= LEAST_MEMBERS:
            self._kept = _Kept(section, copy_of(result, self.executor), group.size, group.superseded)
        self._settle(section)

    def drop(self) -> None:
        self._kept = None

    def fetch(self, section: Section, group: ConnectedGroup, cause: str) -> Group | None:
        """Returns a group whose next exchange has another member's result and whose later ones fail, or else None."""
        self._settle(section)
        if group.size < LEAST_MEMBERS:
            return None
        machine, broken = self.machine, self.machine.life.membership
        machine.handle(events.ExchangeFailed(cause))
        with self.reporter.waiting():
            # Only the next membership says who is left to ask.
            machine.wait_until(lambda life: life.newest.number > broken.number or life.must_stop)
            try:
                kept = self._ask(section, broken)
            except Interrupted:
                return None
        if not kept:
            return None
        log.info("going on with another member's result of the exchange that broke")
        group.superseded = kept.superseded
        return _Fetched(group, kept.result, self.executor)

    def _settle(self, section: Section) -> None:
        self._settled = section
        if self._is_awaited:
            self._is_awaited = False
            self.server.refresh()

    def _ask(self, section: Section, broken: Membership) -> KeptResult | None:
        life = self.machine.life
        others = [peer for peer in life.newest.peers if peer.id in broken.member_ids and peer.id != life.worker]
        if life.must_stop or not others:
            return None

        def is_in_vain() -> bool:
            return self.machine.life.must_stop or any(peer not in self.machine.life.newest.peers for peer in others)

        wait = Wait(ASK_AGAIN_SECONDS, is_in_vain, self.reporter.restart_wait)
        question = AskResult(membership=broken.number, section=section)
        answers = self.peers.ask(others, question, wait)
        holders = [peer for peer, answer in zip(others, answers, strict=True) if Posted.model_validate(answer).value]
        if not holders:
            return None
        source = holders[life.worker % len(holders)]  # So that several that have missed it spread over the holders.
        [answer] = self.peers.ask([source], question.model_copy(update={"wants_it": True}), wait)
        return KeptResult.model_validate(value) if (value := Posted.model_validate(answer).value) else None

    def _answer(self, question: AskResult) -> Posted | None:
        self._is_awaited = True
        # In this order, since a result is kept before its section is settled.
        life, settled, kept = self.machine.life, self._settled, self._kept
        if not kept or kept.section != question.section:
            # Even in an interrupted group, an exchange ends well on a member that has been sent all it needs.
            is_in_group = life.stage == Stage.TRAINING and life.membership.number == question.membership
            return None if is_in_group and settled < question.section else Posted(value=None)
        if not question.wants_it:
            return Posted(value=True)
        result = to_message(kept.result, kept.section.iteration, kept.section.exchanges, kept.size, self.executor)
        return Posted(value=KeptResult(result=result, superseded=kept.superseded).to_tree())


class _Fetched(GroupWrapper):
    def __init__(self, broken: Group, result: Exchanged, executor: Executor) -> None:
        super().__init__(broken)
        self._results, self._executor = [result], executor

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        if not self._results:
            return self.inner.sum(compute, words, overlap)
        result = self._results.pop()
        return Total(self._executor.from_tree(result.value), result.words or [])

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return list(self._results.pop().value) if self._results else self.inner.gather(compute)
