"""The elastic loop: runs one `vf` call to its end, in whatever groups the operator names."""

import time
from dataclasses import dataclass

from virtualflow.logs import log
from virtualflow.protocol.journal import Journal
from virtualflow.task import Interrupted, Tree
from virtualflow.worker.call import Call
from virtualflow.worker.checkpoint_writer import Writer
from virtualflow.worker.connected_group import ConnectedGroup
from virtualflow.worker.formation import Formation, Seat
from virtualflow.worker.history import HistoryFile
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.peers import Peers
from virtualflow.worker.resumption import make_checkpoint
from virtualflow.worker.standby import Standby
from virtualflow_api.messages import IDLE_DEVICES, Formed, Membership, Pace, Remap, State

RETRY_SECONDS = 5


class Abandoned(BaseException):
    """The worker must go without a handover. It has written what checkpoint it could."""


@dataclass
class ElasticLoop:
    formation: Formation
    peers: Peers
    journal: Journal
    link: OperatorLink
    writer: Writer | None
    history: HistoryFile

    def __post_init__(self) -> None:
        self.seat: Seat | None = None
        self._standby = Standby(self.peers, self.journal, self.link)
        self._spent = 0
        """Memberships up to this number are behind us."""
        self._stopped: float | None = None
        """When this worker last made progress. None until it has been in a group."""
        self._too_slow = 0
        self._chief_saves = False
        """The last group ended in good order under another chief, who has the same state to checkpoint."""

    def run(self, call: Call) -> Tree:
        """Returns the task's result, or raises `Overtaken` if the others have finished the call first."""
        if self._stopped is not None:
            self._stopped = time.monotonic()
        elif not self._standby.is_ordered:
            self.link.start("waiting_seconds")
            self.link.update(state=State.READY)
        while True:
            if self.seat and self._is_over(self.seat):
                self._leave(self.seat)
            membership = self.seat.membership if self.seat else self._await_membership(call)
            try:
                seat = self._join(call, membership)
                while not call.task.done:
                    self._tick(call, seat)
                    if self._is_over(seat):
                        break
            except Interrupted as cause:
                self.seat, self._spent, self._chief_saves = None, membership.number, False
                if not self.link.interrupts(membership.number):
                    log(f"the group broke up, and waits for the operator: {cause}")
                    self.link.update(broken=membership.number)
                continue
            if call.task.done:
                self.link.start(None)
                return call.task.finish(seat.group)

    def pace(self) -> Pace | None:
        lanes = self.formation.lanes.count
        if seat := self.seat:
            return seat.group.stopwatch.pace(seat.membership.number, len(seat.group.nodes), lanes)
        return (trial := self._standby.pace) and trial.model_copy(update={"lanes": lanes})

    def _join(self, call: Call, membership: Membership) -> Seat:
        self.link.start(None)
        is_new = self.seat is None
        self.seat, state = self.formation.join(call, membership, self.seat)
        call.observe()
        if is_new:
            self._report(call, self.seat)
            if call.tick and self.seat.is_chief and self.writer:
                self.writer.submit(make_checkpoint(self.journal, call, state))
        if not call.begun:
            call.begun = True
            call.task.begin(self.seat.group)
        return self.seat

    def _tick(self, call: Call, seat: Seat) -> None:
        self.link.start("busy_seconds")
        steps = call.progress.step
        seat.group.stopwatch.start_tick()
        call.task.advance(seat.group)
        call.tick += 1
        self.link.ticks += 1
        self.peers.release_state()
        if seat.mixed:
            self.formation.align(call, seat)
        call.observe()
        progress = call.progress
        lap = seat.group.stopwatch.keep_tick() if progress.step > steps else None
        if isinstance(seat.group, ConnectedGroup):
            if lap:
                seat.group.balancer.note(lap, call.fingerprint)
            self._balance(seat, seat.group, progress.step)
        self._stopped = time.monotonic()
        if seat.is_chief:
            self.history.note(progress)
            if self.writer and self.writer.due:
                self.writer.submit(make_checkpoint(self.journal, call))

    def _balance(self, seat: Seat, group: ConnectedGroup, step: int) -> None:
        number = seat.membership.number
        if group.rebalance():
            self._tell_share(seat, step)
            if seat.is_chief:
                self.link.update(remap=Remap(number=number, step=step, counts=list(group.balancer.mapping.counts)))
        if self._too_slow != (too_slow := number if group.rank in group.balancer.too_slow else 0):
            self._too_slow = too_slow
            self.link.update(too_slow=too_slow)

    def _is_over(self, seat: Seat) -> bool:
        if self.link.interrupts(seat.membership.number):
            return True
        if isinstance(seat.group, ConnectedGroup):
            return seat.group.superseded
        return self.link.membership.number > seat.membership.number

    def _leave(self, seat: Seat) -> None:
        self.seat, self._spent = None, seat.membership.number
        self._chief_saves = not seat.is_chief and not self.link.interrupts(self._spent)

    def _await_membership(self, call: Call) -> Membership:
        """Returns the next membership that has this worker as a member. Until then it serves as a donor or standby."""
        me = self.peers.worker

        def is_news() -> bool:
            newest = self.link.membership
            return self.link.abandoned or (newest.number > self._spent and me in [peer.id for peer in newest.peers])

        while True:
            self.link.start("waiting_seconds")
            self.link.wait_until(lambda: is_news() or self._standby.is_ordered)
            self.link.start(None)
            if self._standby.is_ordered:
                self._stopped = None
                self._standby.wait(call)
                continue
            if self.link.abandoned:
                self._save(call)
                raise Abandoned
            membership = self.link.membership
            if me in membership.member_ids:
                return membership
            self._spent = membership.number
            if membership.members:
                self.formation.donate(call, membership)
            elif self.writer:
                # Nobody is left to hand over to. The operator lets this worker go only once the state is on disk.
                while not (saved := self._chief_saves or self._save(call)):
                    if self.link.wait_until(is_news, RETRY_SECONDS):
                        break
                if saved:
                    self.link.update(saved=membership.number)
            self._chief_saves = False

    def _save(self, call: Call) -> bool:
        if not self.writer or not self.peers.holds_state or not (call.tick or call.index):
            return True
        return self.writer.write_now(make_checkpoint(self.journal, call))

    def _report(self, call: Call, seat: Seat) -> None:
        now, group, step = time.monotonic(), seat.group, call.progress.step
        pause = None if self._stopped is None else now - self._stopped
        formed = Formed(
            number=seat.membership.number,
            step=step,
            virtual_nodes=len(group.nodes),
            pause_seconds=pause,
            engine=seat.engine,
        )
        self._stopped, self.link.ticks = now, 0
        self._tell_share(seat, step)
        self.link.update(state=State.JOINED, formed=formed)

    def _tell_share(self, seat: Seat, step: int) -> None:
        group = seat.group
        if idleness := self.formation.lanes.idleness(group.nodes):
            self.link.warn(IDLE_DEVICES, idleness)
        else:
            self.link.withdraw(IDLE_DEVICES)
        log(
            f"from step {step}, worker {self.peers.worker} runs virtual nodes {group.nodes[0]}-{group.nodes[-1]} "
            f"in a group of {group.size}{f' over {seat.engine}' if seat.engine else ''}"
            f"{', as chief' if seat.is_chief else ''}"
        )
