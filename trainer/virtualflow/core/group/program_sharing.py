"""Passing compiled programs from a member to a newcomer, since on a GPU compiling is the slow part of a start."""

import contextlib
import logging
from dataclasses import dataclass
from functools import partial

from virtualflow.core.backend import Backend
from virtualflow.core.group.peer_client import PeerClient, Wait
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.peer_messages import AskPrograms, Posted
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import Peer

log = logging.getLogger(__name__)

MOST_BYTES = 256 << 20
TIMEOUT_SECONDS = 3


@dataclass
class ProgramSharing:
    """Gives this worker's programs to workers that compute as it does, and takes theirs."""

    backend: Backend
    machine: StateMachine
    server: PeerServer
    peers: PeerClient

    def __post_init__(self) -> None:
        self._has_asked = False
        self.server.route(AskPrograms, self._answer)

    def take(self) -> None:
        """On its first call, takes the programs of one member. If none gives them, the worker compiles its own."""
        if self._has_asked or (programs := self.backend.programs) is None:
            return
        self._has_asked = True
        self.machine.wait_until(lambda life: life.desired or life.abandoned)
        life = self.machine.life
        members = [member for member in life.newest.members if member.id != life.worker]
        first = life.worker % max(len(members), 1)  # So that several newcomers spread over the members.
        with contextlib.suppress(Interrupted):
            for member in members[first:] + members[:first]:
                wait = Wait(TIMEOUT_SECONDS, partial(self._has_gone, member))
                theirs = Posted.model_validate(self.peers.ask_without_files(member, wait, self._question())).value
                if theirs:
                    programs.adopt(theirs)
                    log.info(f"took {len(theirs)} compiled program(s) from worker {member.id}")
                if theirs is not None:
                    return

    def _has_gone(self, member: Peer) -> bool:
        return member not in self.machine.life.newest.peers

    def _question(self) -> AskPrograms:
        return AskPrograms(numerics=self.backend.numerics(), likeness=self.backend.likeness(), exact=self.backend.exact)

    def _answer(self, question: AskPrograms) -> Posted:
        programs = self.backend.programs
        if programs is None or question != self._question():
            return Posted(value=None)
        return Posted(value=programs.export(MOST_BYTES))
