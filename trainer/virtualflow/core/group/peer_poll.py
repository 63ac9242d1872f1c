"""How a worker outside the group learns how far the job is, while the group trains on."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.group.peer_client import ASK_AGAIN_SECONDS, PeerClient, Wait
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.journal import Journal, JournalPage
from virtualflow.core.protocol.peer_messages import AskJournal, AskStatus, CallStatus, PeerStatus
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import PEERS_UNREACHABLE, Outcome, Peer, Port, StepTiming, Verdict

WARN_AT_ATTEMPT = 2
GIVE_UP_AT_ATTEMPT = 12


class GroupStatus(NamedTuple):
    """What a poll of all peers has found."""

    call: CallStatus | None
    """The call of the peer that is furthest on."""
    timings: list[StepTiming]


@dataclass
class PeerPoll:
    """Polls the other workers for their status and their journal, and answers their polls."""

    server: PeerServer
    peers: PeerClient
    machine: StateMachine
    journal: Journal
    reporter: Reporter
    current_call: Callable[[], Call | None]
    step_timing: Callable[[], StepTiming | None]

    def __post_init__(self) -> None:
        self.server.route(AskStatus, lambda question: self._own_status())
        self.server.route(AskJournal, lambda question: self.journal.page(question.since))

    def poll(self) -> GroupStatus | None:
        """Brings the journal up to date. Returns None if no peer holds the job's state."""
        self.machine.wait_until(lambda life: life.desired or life.abandoned)
        for attempt in itertools.count(1):
            everyone = self.machine.life.newest.peers
            with contextlib.suppress(Interrupted):
                status = self._poll(everyone)
                break
            message = (
                f"Worker {self.machine.life.worker} gets no answer from the workers at "
                f"{', '.join(peer.address for peer in everyone[:8])}. Check that they can reach each other, on port "
                f"{Port.PEER_RPC}, and that none is stuck in a long call into C."
            )
            if attempt == WARN_AT_ATTEMPT:
                self.reporter.warn(PEERS_UNREACHABLE, message)
            if attempt == GIVE_UP_AT_ATTEMPT:
                self.peers.host.process.exit(
                    Outcome(verdict=Verdict.CRASHED, reason=PEERS_UNREACHABLE, message=message)
                )
        self.reporter.withdraw(PEERS_UNREACHABLE)
        return status

    def data_position(self, index: int) -> Tree:
        """Returns where the group is in this call, if the group is in it and this worker is outside the group."""
        status = None if self.machine.life.holds_state else self.poll()
        return status.call.data_position if status and status.call and status.call.index == index else None

    def _poll(self, everyone: list[Peer]) -> GroupStatus | None:
        if not (peers := [peer for peer in everyone if peer.id != self.machine.life.worker]):
            return None
        wait = Wait(ASK_AGAIN_SECONDS, unless=lambda: any(p not in self.machine.life.newest.peers for p in everyone))
        statuses = [PeerStatus.model_validate(answer) for answer in self.peers.ask(peers, AskStatus(), wait)]
        for status in statuses:
            self.journal.merge_summary(status.summary)
        peer, best = max(zip(peers, statuses, strict=True), key=lambda pair: (pair[1].holds, pair[1].finished))
        if best.finished > (since := len(self.journal.records)):
            [page] = self.peers.ask([peer], AskJournal(since=since), wait)
            self.journal.merge_page(JournalPage.model_validate(page))
        timings = [StepTiming.model_validate(status.timing) for status in statuses if status.timing]
        return GroupStatus(best.call, timings) if best.holds else None

    def _own_status(self) -> PeerStatus:
        call, timing = self.current_call(), self.step_timing()
        return PeerStatus(
            holds=self.machine.life.holds_state,
            finished=len(self.journal.records),
            summary=self.journal.summary(),
            timing=timing.to_dict() if timing else None,
            call=call
            and CallStatus(
                index=call.index,
                fingerprint=call.fingerprint,
                data_position=call.data_position,
                iteration=call.iteration,
            ),
        )
