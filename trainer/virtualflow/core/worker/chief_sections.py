"""Seeing to it that chief-only code within a call runs even if the chief dies.

A section is the code between two exchanges, and nobody can run one again after passing it. So a member that asks
whether it is the chief gets no answer until the chief has finished the section, and then also gets its files. If the
chief is lost first, or will not get there, the next member in line is told that it is the chief.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Sequence

from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.group.peer_client import ASK_AGAIN_SECONDS, PeerClient, Wait
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.protocol.peer_messages import AskSection, Section, SectionOutcome
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Total
from virtualflow_api.messages import Peer

log = logging.getLogger(__name__)

FAN_OUT = 4
"""Members ask along a tree, so that the chief sends its files to no more than this many."""
ABANDONED_SECONDS = 60
"""How long a worker that no operator guides waits for a peer that says nothing."""


class ChiefSections:
    """Decides for each section whether this worker is its chief, and answers members that wait for it."""

    def __init__(
        self,
        clock: Clock,
        machine: StateMachine,
        server: PeerServer,
        peers: PeerClient,
        output: JobOutput,
        reporter: Reporter,
    ) -> None:
        self._clock, self._machine, self._peers, self._output, self._reporter = clock, machine, peers, output, reporter
        self._open: Section | None = None
        self._thread = threading.get_ident()
        self._is_groups_chief = False
        self._acts: bool | None = None
        """Whether this worker is the chief of the open section, once that is decided."""
        self._is_performed = False
        """Whether the open section counts as run by a chief, once it is closed."""
        self._passed = self._performed = Section(-1, 0, 0)
        self._is_awaited = False
        self._membership = machine.life.membership
        """The membership of the group in which the open section began."""
        self._sure_to_finish: tuple[int, int] | None = None
        """The call and the iteration that this worker runs to its end even if its group breaks, if any."""
        self._server = server
        server.route(AskSection, self._answer)

    def enter(self, group: Group) -> None:
        """Is called before each iteration, since the chief may have changed."""
        self._is_groups_chief, self._membership = group.rank == group.chief_rank, self._machine.life.membership
        self._output.copy.set_author(self._is_groups_chief)

    def leave(self) -> None:
        """Is called when this worker is in no group any more."""
        self._output.copy.set_author(False)

    def open(self, section: Section) -> None:
        self._open, self._thread, self._acts = section, threading.get_ident(), self._is_groups_chief or None
        self._is_performed = self._is_groups_chief

    def close(self, whole_call: bool = False) -> None:
        if (section := self._open) is None:
            return
        self._open, section = None, section._replace(iteration=sys.maxsize) if whole_call else section
        self._output.copy.touch()
        if self._is_performed:
            self._performed = max(self._performed, section)
        self._passed = max(self._passed, section)
        if self._is_awaited:
            self._is_awaited = False
            self._server.refresh()

    def around(self, call: Call, group: Group) -> Group:
        """Opens an iteration's first section. Returns a group whose exchanges each close one and open the next."""
        self._sure_to_finish = None if call.can_rewind else (call.index, call.iteration)
        self.open(first := Section(call.index, call.iteration, 0))
        return _Sectioned(group, self, first) if group.size > 1 else group

    def is_chief(self) -> bool:
        if self._open is None or threading.get_ident() != self._thread:
            return self._is_groups_chief
        if self._acts is None:
            with self._reporter.waiting():
                was_run = self._await_others(self._open)
            life = self._machine.life
            self._acts = not was_run and any(peer.id == life.worker for peer in life.newest.peers)
            self._is_performed = was_run or self._acts
            if self._acts:
                log.info("running chief-only code in place of the chief, which has not got to its end")
                self._output.copy.set_author(True)
        return self._acts

    def _await_others(self, section: Section) -> bool:
        """Returns whether one of the members that are ahead in line has run the section."""
        membership = self._membership
        line = sorted(membership.members, key=lambda peer: peer.id != membership.chief)
        place = [peer.id for peer in line].index(self._machine.life.worker)
        parent, question = line[(place - 1) // FAN_OUT], AskSection(membership=membership.number, section=section)
        return any(self._has_performed(peer, question) for peer in (parent, *(p for p in line[:place] if p != parent)))

    def _has_performed(self, peer: Peer, question: AskSection) -> bool:
        heard = self._clock.now()

        def hear() -> None:
            nonlocal heard
            heard = self._clock.now()
            self._reporter.restart_wait()

        def is_lost() -> bool:
            life = self._machine.life
            # One that has just vanished may have completed the job, and nobody may start writing over its files.
            is_gone = peer not in life.newest.peers and not (life.desired and peer.id in life.desired.vanished)
            return is_gone or (life.abandoned and self._clock.now() - heard > ABANDONED_SECONDS)

        wait = Wait(ASK_AGAIN_SECONDS, unless=is_lost, on_data=hear)
        while not is_lost():
            with contextlib.suppress(Interrupted):
                outcome = SectionOutcome.model_validate(self._peers.ask([peer], question, wait)[0])
                if outcome.performed:
                    self._output.has_backlog = outcome.has_backlog
                return outcome.performed
        return False

    def _answer(self, question: AskSection) -> SectionOutcome | None:
        self._is_awaited, life, passed = True, self._machine.life, self._passed
        if self._performed >= question.section:
            return SectionOutcome(performed=True, has_backlog=self._output.has_backlog)
        has_left = life.last_stale >= question.membership and question.section[:2] != self._sure_to_finish
        will_not = passed >= question.section or has_left or life.stage == Stage.DISPUTING
        return SectionOutcome(performed=False) if will_not else None


class _Sectioned(GroupWrapper):
    def __init__(self, group: Group, sections: ChiefSections, first: Section) -> None:
        super().__init__(group)
        self._sections, self._section = sections, first

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        self._sections.close()
        total = self.inner.sum(compute, words, overlap)
        self._open_next()
        return total

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        self._sections.close()
        results = self.inner.gather(compute)
        self._open_next()
        return results

    def _open_next(self) -> None:
        self._section = self._section._replace(exchanges=self._section.exchanges + 1)
        self._sections.open(self._section)
