"""Forming a group: at the start of each call, and after each change of membership.

Everyone publishes a handshake that says how far it is, and those that differ from the one that is furthest on copy its
state. Then the engine is formed anew, behind a barrier.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from virtualflow.core import codec
from virtualflow.core.audit.auditor import Auditor
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption
from virtualflow.core.codec import Tree
from virtualflow.core.comm.connector import Connector
from virtualflow.core.errors import EngineError
from virtualflow.core.executor import Executor
from virtualflow.core.group.catch_up_client import CatchUpClient
from virtualflow.core.group.catch_up_log import CatchUpLog
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.group.posts import Posts
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.mapping.balancer import TimingSummary, first_mapping
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol import events
from virtualflow.core.protocol.fingerprint import differing_numerics
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.peer_messages import CallState, Handshake, PostKey
from virtualflow.core.protocol.state_copy import plan_state_copy
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import NOT_CONNECTED, Membership

log = logging.getLogger(__name__)

FormedGroup = SoloGroup | ConnectedGroup


@dataclass
class Formation:
    """Brings a membership's workers to the same state, and connects them."""

    virtual_nodes: int
    executor: Executor
    connector: Connector
    clock: Clock
    machine: StateMachine
    posts: Posts
    journal: Journal
    resumption: Resumption
    reporter: Reporter
    catch_up_log: CatchUpLog
    catch_up_client: CatchUpClient
    auditor: Auditor
    solo_group: Callable[[], SoloGroup]

    def __post_init__(self) -> None:
        self.mixed = False
        """Whether the numerics of the last group's members differ, so their updates may too."""
        self.has_gone_alone = False
        """Whether this worker has finished an iteration alone since then, and so without the others' words."""
        self.timing: tuple[object, TimingSummary] | None = None
        """How fast this worker was in its last group, and at what."""
        self._me = self.machine.life.worker

    def join(
        self, call: Call, membership: Membership, group: FormedGroup | None
    ) -> Iterations[tuple[FormedGroup, CallState | None]]:
        """Returns once all members have the same state, with a copy of it if one was made on the way.

        `group` is given at the start of a call, if the group of the last call goes on.
        """
        if (yield from self.catch_up_client.arrive(call, membership)):
            self.machine.handle(events.StateAcquired())
        others = [peer for peer in (membership.members if group else membership.peers) if peer.id != self._me]
        state = call.save() if others and self._must_compare(call) else None
        handshakes = {self._me: self._publish_handshake(call, membership, state)}
        answers = self.posts.fetch(others, PostKey("handshake", membership.number, call.index))
        handshakes |= {
            peer.id: Handshake.model_validate(handshake)
            for peer, handshake in zip(others, answers, strict=True)
            if handshake
        }
        for handshake in handshakes.values():
            self.journal.merge_summary(handshake.summary)
        state = self._copy_state(call, membership, handshakes, state)
        self.catch_up_log.drop(membership.member_ids)
        members = {member: handshakes[member] for member in membership.member_ids}
        self._note_numerics([handshake.numerics for handshake in members.values()])
        if not group:
            self.auditor.enter(call, members)
        group = group or self.connect(call, membership, members)
        self.has_gone_alone = False
        return group, state

    def hand_over(self, call: Call, membership: Membership) -> None:
        state = call.save() if self._must_compare(call) else None
        self._publish_handshake(call, membership, state)
        if self.machine.life.holds_state:
            self.posts.publish_state(PostKey("state", membership.number, call.index), state or call.save())

    def align(self, call: Call, membership: Membership, group: ConnectedGroup) -> None:
        """Follows an iteration in a mixed group. If states differ, all take the chief's, so that they cannot drift.

        They seldom do. All members get the same sums, and few updates round differently from one device to another.
        """
        checksum = None if call.task.done else call.task.checksum()
        if checksum is not None and len(set(group.poll(checksum))) == 1:
            return
        key = PostKey("update", membership.number, call.index, call.iteration)
        if group.rank == group.chief_rank:
            self.posts.withdraw_all()
            self.posts.publish_state(key, call.save())
        else:
            call.load(self.posts.fetch_state(call, [membership.members[group.chief_rank]], key))

    def _must_compare(self, call: Call) -> bool:
        """Equal iterations mean equal state, except after the script's own code, a mixed group or going alone."""
        return self.machine.life.holds_state and (call.iteration == 0 or self.mixed or self.has_gone_alone)

    def handshake(self, call: Call, state: CallState | None) -> Handshake:
        """Describes this worker to the others. If `state` is given, they compare theirs with it."""
        return Handshake(
            iteration=call.iteration if self.machine.life.holds_state else -1,
            checksum=codec.checksum(state.to_tree()) if state else None,
            fingerprint=call.fingerprint,
            numerics=self.executor.backend.numerics(),
            summary=self.journal.summary(),
            timing=list(self.timing[1]) if self.timing and self.timing[0] == call.fingerprint else None,
            audit=self.auditor.terms,
            **self.connector.greeting(),
        )

    def _publish_handshake(self, call: Call, membership: Membership, state: CallState | None) -> Handshake:
        handshake = self.handshake(call, state)
        self.posts.withdraw_all()
        self.posts.publish(PostKey("handshake", membership.number, call.index), handshake.to_tree())
        return handshake

    def _copy_state(
        self, call: Call, membership: Membership, handshakes: dict[int, Handshake], state: CallState | None
    ) -> CallState | None:
        source, receivers = plan_state_copy(membership, handshakes)
        call.must_match(handshakes[source].fingerprint)
        key = PostKey("state", membership.number, call.index)
        if self._me == source and not self.machine.life.holds_state:
            self._originate(call)
        if self._me == source and receivers:
            state = state or call.save()
            self.posts.publish_state(key, state)
        if self._me in receivers:
            received = self.posts.fetch_state(call, [peer for peer in membership.peers if peer.id == source], key)
            self.catch_up_log.drop()
            state = call.load(received)
        self.machine.handle(events.StateAcquired())
        self.resumption.forget()
        return state

    def _originate(self, call: Call) -> None:
        self.resumption.refresh()
        if (saved := self.resumption.resume(call)) and saved.state.iteration >= call.iteration:
            self.resumption.load(call, saved)
        elif call.iteration and self.catch_up_client.has_skipped_chief_code:
            log.info("leaving, so that a new worker runs the chief-only code that this one has passed")
            self.machine.handle(events.StateUnusable())
            self.machine.wait_until(lambda life: False)
        elif saved:  # It got that state as a standby, or while it caught up.
            log.info(f"going on from this worker's own state at step {call.progress.step}, which is newer")
        if self.journal.has_finished(call.index):
            raise Interrupted

    def connect(self, call: Call, membership: Membership, handshakes: dict[int, Handshake]) -> FormedGroup:
        self.connector.release()
        group: FormedGroup
        if len(handshakes) > 1:
            group = self._connect_to_others(call, membership, handshakes)
        else:
            group = self.solo_group()
            self.connector.go_alone()
        self.reporter.withdraw(NOT_CONNECTED)
        return group

    def _connect_to_others(
        self, call: Call, membership: Membership, handshakes: dict[int, Handshake]
    ) -> ConnectedGroup:
        rank = membership.member_ids.index(self._me)

        def meet(value: Tree) -> list[Tree]:
            key = PostKey("formed", membership.number, call.index)
            self.posts.publish(key, value)
            others = self.posts.fetch([peer for peer in membership.members if peer.id != self._me], key)
            return [*others[:rank], value, *others[rank:]]

        timings = [TimingSummary(*handshake.timing) if handshake.timing else None for handshake in handshakes.values()]
        try:
            connection = self.connector.connect(membership, rank, handshakes, meet)
            group = ConnectedGroup(
                membership,
                first_mapping(timings, self.virtual_nodes, self.executor.exact),
                connection,
                self.executor,
                self.clock,
                self.machine,
                self.reporter,
            )
            group.check()
        except EngineError as error:
            if not self.machine.life.is_interrupted(membership.number):
                self.reporter.warn(NOT_CONNECTED, f"Worker {self._me} could not connect to its group: {error}")
            raise Interrupted(str(error)) from None
        return group

    def _note_numerics(self, kinds: list[dict[str, str]]) -> None:
        self.mixed = any(kind != kinds[0] for kind in kinds)
        self.journal.note(numerics=kinds)
        if names := differing_numerics(self.journal.numerics):
            self.reporter.warn(
                "NotReproducible",
                f"Workers of this job have differed in: {', '.join(names)}. They keep equal weights, but with other "
                "hardware, settings or releases the run may no longer be reproducible bit for bit.",
            )
