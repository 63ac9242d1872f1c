"""Forming a group: at the start of each call, and after each change of membership.

Everyone posts a hello that says how far it is. All read the same hellos, so all pick the same source, the one that is
furthest on, and those that differ from it copy its state. Then the engine is re-formed, behind a barrier.
"""

from dataclasses import dataclass

from virtualflow import codec, numerics
from virtualflow.engines.choice import Engines
from virtualflow.engines.engine import EngineError
from virtualflow.plan.mapping import Mapping
from virtualflow.protocol.journal import Journal
from virtualflow.step.lanes import Lanes
from virtualflow.task import Interrupted, Tree
from virtualflow.worker.call import Call
from virtualflow.worker.connected_group import ConnectedGroup
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.peers import Overtaken, Peers
from virtualflow.worker.resumption import Resumption
from virtualflow.worker.solo_group import SoloGroup
from virtualflow_api.messages import NCCL_UNUSED, NOT_CONNECTED, Membership, Peer


@dataclass(frozen=True)
class Seat:
    """A worker's place in a group that has formed."""

    membership: Membership
    group: SoloGroup | ConnectedGroup
    mixed: bool
    """The members' numerics differ, so their updates may too."""

    @property
    def is_chief(self) -> bool:
        return self.group.rank == self.group.chief_rank

    @property
    def engine(self) -> str | None:
        return self.group.engine.name if isinstance(self.group, ConnectedGroup) else None


@dataclass
class Formation:
    virtual_nodes: int
    peers: Peers
    engines: Engines
    lanes: Lanes
    journal: Journal
    resumption: Resumption
    link: OperatorLink

    def __post_init__(self) -> None:
        self._may_have_drifted = False

    def join(self, call: Call, membership: Membership, seat: Seat | None) -> tuple[Seat, Tree]:
        """Returns once all members have the same state, with a copy of it if one was made on the way.

        `seat` is given at the start of a call, if the group of the last call goes on.
        """
        everyone = membership.members if seat else membership.peers
        others = [peer for peer in everyone if peer.id != self.peers.worker]
        state = call.save() if others and self._must_compare(call) else None
        hellos = {self.peers.worker: self._greet(call, membership, state)}
        answers = self.peers.fetch(others, ("hello", membership.number, call.index, 0))
        hellos |= {peer.id: hello for peer, hello in zip(others, answers, strict=True) if hello}
        for hello in hellos.values():
            self.journal.merge(hello["summary"])
        state = self._level(call, membership, hellos, state)
        kinds = [hellos[member]["numerics"] for member in membership.member_ids]
        self._note_numerics(kinds)
        self._may_have_drifted = mixed = any(kind != kinds[0] for kind in kinds)
        return seat or Seat(membership, self._connect(call, membership, hellos), mixed), state

    def donate(self, call: Call, membership: Membership) -> None:
        self.peers.announce_donation(membership.number)
        state = call.save() if self._must_compare(call) else None
        self._greet(call, membership, state)
        if self.peers.holds_state:
            self.peers.post(("state", membership.number, call.index, 0), state or call.save())

    def align(self, call: Call, seat: Seat) -> None:
        """After a tick in a mixed group: if states differ, all take the chief's, so that they cannot drift apart.

        They seldom do. All members get the same sums, and few updates round differently from one device to another.
        """
        assert isinstance(seat.group, ConnectedGroup)
        checksum = None if call.task.done else call.task.checksum()
        if checksum is not None and len(set(seat.group.poll(checksum))) == 1:
            return
        key = ("update", seat.membership.number, call.index, call.tick)
        if seat.is_chief:
            self.peers.withdraw()
            self.peers.post(key, call.save())
        else:
            call.load(self.peers.fetch([seat.membership.members[seat.group.chief_rank]], key)[0])

    def _must_compare(self, call: Call) -> bool:
        """Equal ticks mean equal state, except after the script's own code or a mixed group."""
        return self.peers.holds_state and (call.tick == 0 or self._may_have_drifted)

    def _greet(self, call: Call, membership: Membership, state: Tree) -> Tree:
        hello = {
            "tick": call.tick if self.peers.holds_state else -1,
            "checksum": state and codec.checksum(state),
            "fingerprint": call.fingerprint,
            "numerics": numerics.describe(),
            **self.engines.greeting(),
            "summary": self.journal.summary(),
        }
        self.peers.withdraw()
        self.peers.post(("hello", membership.number, call.index, 0), hello)
        return hello

    def _level(self, call: Call, membership: Membership, hellos: dict[int, Tree], state: Tree) -> Tree:
        source = max(hellos, key=lambda worker: (hellos[worker]["tick"], worker == membership.chief, -worker))
        theirs, me = hellos[source], self.peers.worker
        call.must_match(theirs["fingerprint"])
        behind = [
            member
            for member in membership.member_ids
            if member != source
            and (theirs["tick"] < 0 or any(hellos[member][name] != theirs[name] for name in ("tick", "checksum")))
        ]
        key = ("state", membership.number, call.index, 0)
        if me == source and not self.peers.holds_state:
            self._originate(call)
        if me == source and behind:
            state = state or call.save()
            self.peers.post(key, state)
        if me in behind:
            # Received whole, then assigned: a transfer that breaks off leaves the old state as it was.
            [state] = self.peers.fetch([_peer(membership, source)], key)
            call.load(state)
        self.peers.holds_state = True
        self.resumption.forget()
        return state

    def _originate(self, call: Call) -> None:
        self.resumption.refresh()
        # A standby may be further on than the checkpoint.
        if (saved := self.resumption.state_for(call)) and saved["tick"] >= call.tick:
            call.load(saved)
        if call.index < len(self.journal.records):
            raise Overtaken

    def _connect(self, call: Call, membership: Membership, hellos: dict[int, Tree]) -> SoloGroup | ConnectedGroup:
        self.engines.release()
        hellos = {member: hellos[member] for member in membership.member_ids}
        if len(hellos) > 1 and (reason := self.engines.why_not_nccl(hellos)):
            self.link.warn(NCCL_UNUSED, f"Gradients pass through host memory and not over NCCL, because {reason}.")
        else:
            self.link.withdraw(NCCL_UNUSED)
        group = self._form(call, membership, hellos) if len(hellos) > 1 else SoloGroup(self.virtual_nodes, self.lanes)
        self.link.withdraw(NOT_CONNECTED)
        return group

    def _form(self, call: Call, membership: Membership, hellos: dict[int, Tree]) -> ConnectedGroup:
        me = self.peers.worker
        rank = membership.member_ids.index(me)

        def meet(value: Tree) -> list[Tree]:
            key = ("formed", membership.number, call.index, 0)
            self.peers.post(key, value)
            others = self.peers.fetch([peer for peer in membership.members if peer.id != me], key)
            return [*others[:rank], value, *others[rank:]]

        try:
            engine = self.engines.form(membership, rank, hellos, meet)
            group = ConnectedGroup(
                membership, me, Mapping.even(self.virtual_nodes, len(hellos)), engine, self.lanes, self.link
            )
            group.check()
        except EngineError as error:
            if not self.link.interrupts(membership.number):
                self.link.warn(NOT_CONNECTED, f"Worker {me} could not connect to its group: {error}")
            raise Interrupted(str(error)) from None
        return group

    def _note_numerics(self, kinds: list[dict[str, str]]) -> None:
        self.journal.merge({"numerics": kinds})
        if names := numerics.differences(self.journal.numerics):
            self.link.warn(
                "NotReproducible",
                f"Workers of this job have differed in: {', '.join(names)}. They keep equal weights, but the run is no "
                "longer reproducible bit for bit.",
            )


def _peer(membership: Membership, worker: int) -> Peer:
    return next(peer for peer in membership.peers if peer.id == worker)
