"""Finding a group in which to redo a broken exchange, for a worker that cannot rewind its iteration.

In the middle of an iteration, the state can be neither copied nor replaced. So a group can form there only if all its
members have broken off at the very same exchange. They get there after a worker is lost, since one that is behind
fetches the result that it has missed, and one that is between two iterations begins the next. In any other case, such
as when a newcomer is to join, the worker finishes its iteration alone. That takes longer but gives the same bits, and
the group then forms between iterations as always.
"""

from dataclasses import dataclass
from typing import NamedTuple

from virtualflow.core.call import Call
from virtualflow.core.group.peer_server import PeerServer
from virtualflow.core.group.posts import Posts
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.protocol.lifecycle import Stage, can_form_within_iteration
from virtualflow.core.protocol.peer_messages import AskRedo, Handshake, Posted, Section
from virtualflow.core.task import Interrupted
from virtualflow.core.worker.formation import Formation, FormedGroup
from virtualflow_api.messages import Membership


class _Offer(NamedTuple):
    question: AskRedo
    handshake: Handshake


@dataclass
class Redo:
    """Keeps count of a worker's exchanges, and agrees with the other survivors on how to redo a broken one."""

    machine: StateMachine
    server: PeerServer
    posts: Posts
    formation: Formation

    def __post_init__(self) -> None:
        self.section = Section(-1, 0, 0)
        """The code that this worker is in, or whose closing exchange it is in."""
        self._offer: _Offer | None = None
        self._is_regrouping = self._is_awaited = False
        self.server.route(AskRedo, self._answer)

    def begin_iteration(self, call: Call) -> None:
        self.section = Section(call.index, call.iteration, 0)

    def note_result(self) -> None:
        self.section = self.section._replace(exchanges=self.section.exchanges + 1)
        if self._is_awaited:
            self._is_awaited = False
            self.server.refresh()

    def regroup(self, call: Call, cause: str) -> FormedGroup | None:
        """Leaves the broken group. Returns the next one, connected, or None if this worker must go on alone."""
        machine, broken = self.machine, self.machine.life.membership
        self._is_regrouping = True
        try:
            while True:
                machine.handle(events.GroupBroke(cause))
                while machine.life.stage == Stage.WAITING:
                    with self.formation.reporter.waiting():
                        machine.wait_until(lambda life: life.has_new_role)
                    machine.handle(events.Idle())
                try:
                    return self._form(call, broken) if machine.life.stage == Stage.FORMING else None
                except Interrupted as again:
                    cause = str(again)
        finally:
            self._is_regrouping = False
            self.server.refresh()

    def _form(self, call: Call, broken: Membership) -> FormedGroup | None:
        membership, me = self.machine.life.membership, self.machine.life.worker
        if not can_form_within_iteration(membership, broken):
            return None
        question = AskRedo(membership=membership.number, section=self.section)
        self._offer = offer = _Offer(question, self.formation.handshake(call, None))
        self.server.refresh()
        others = [peer for peer in membership.members if peer.id != me]
        answers = [
            Posted.model_validate(each).value for each in self.posts.ask_group(others, question, membership.number)
        ]
        if not all(answers):
            return None
        handshakes = {peer.id: Handshake.model_validate(each) for peer, each in zip(others, answers, strict=True)}
        handshakes[me] = offer.handshake
        members = {each: handshakes[each] for each in membership.member_ids}
        self.formation.auditor.enter(call, members)
        return self.formation.connect(call, membership, members)

    def _answer(self, question: AskRedo) -> Posted | None:
        self._is_awaited = True
        # In this order, since an offer is made after the membership is taken up, and before the regrouping ends.
        number, is_regrouping, offer = self.machine.life.membership.number, self._is_regrouping, self._offer
        if offer and offer.question.membership == question.membership:
            return Posted(value=offer.handshake.to_tree() if offer.question == question else None)
        will_not = self.section > question.section or (number >= question.membership and not is_regrouping)
        return Posted(value=None) if will_not else None
