"""A worker that would only slow its group: it follows the job from outside, and times itself until it could keep up."""

import time

from virtualflow.plan.balancer import STANDBY_LOSS
from virtualflow.protocol.journal import Journal
from virtualflow.task import Tree
from virtualflow.worker.call import Call
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.peers import Overtaken, Peers
from virtualflow_api.messages import Pace, State

TRIAL_NODES = 3
TRIAL_SECONDS = 0.5
"""Long enough to use up the burst that a CPU limit allows."""
REST_SECONDS = 1.0
MAX_REST_SECONDS = 60.0
FORGIVEN_SECONDS = 600.0


class Standby:
    def __init__(self, peers: Peers, journal: Journal, link: OperatorLink) -> None:
        self.pace: Pace | None = None
        """Of its last trial."""
        self._peers = peers
        self._journal = journal
        self._link = link
        self._ready = False
        self._returns: list[float] = []
        self._not_before = 0.0

    @property
    def is_ordered(self) -> bool:
        """It is a donor until the group has formed without it."""
        membership, me = self._link.membership, self._peers.worker
        return me in membership.standby_ids and me not in membership.donor_ids and not self._link.abandoned

    def wait(self, call: Call) -> None:
        """Returns when this worker is a standby no more, or raises `Overtaken`."""
        if self._peers.holds_state:
            self._step_out()
        while self.is_ordered:
            overview = self._peers.survey()
            if call.index < len(self._journal.records):
                raise Overtaken
            if overview and call.task.subject is not None and time.monotonic() >= self._not_before:
                self._try(call, overview)
            self._link.wait_until(lambda: not self.is_ordered, REST_SECONDS)
        self.pace = None
        self._returns.append(time.monotonic())

    def _step_out(self) -> None:
        # Its state grows old from here on, and must not win over a checkpoint.
        self._peers.holds_state = self._ready = False
        self._peers.withdraw()
        # Trials can flatter a worker. One that is sent out again and again stays out for longer each time.
        now = time.monotonic()
        self._returns = [moment for moment in self._returns if moment > now - FORGIVEN_SECONDS]
        self._not_before = now + min(MAX_REST_SECONDS, REST_SECONDS * (4 ** len(self._returns) - 1))
        self._link.update(state=State.STANDBY)

    def _try(self, call: Call, overview: Tree) -> None:
        paces = [Pace.model_validate(pace) for pace in overview["paces"] if pace]
        if not paces or len(paces) < len(self._link.membership.members):
            return
        started, nodes = time.monotonic(), 0
        while self.is_ordered and (nodes < TRIAL_NODES or time.monotonic() - started < TRIAL_SECONDS):
            call.task.rehearse()
            nodes += 1
        if not self.is_ordered:
            return
        seconds = (time.monotonic() - started) / nodes
        self.pace = Pace(number=0, virtual_nodes=1, compute_seconds=seconds, exchange_seconds=0, step_seconds=seconds)
        # Well inside the loss that sent it out, so that it does not come and go.
        allowed = max(pace.compute_seconds + STANDBY_LOSS / 4 * pace.step_seconds for pace in paces)
        if self._ready != (ready := seconds <= allowed):
            if ready:
                call.task.prepare(lambda: self._peers.bookmark(call.index))
            self._ready = ready
            self._link.update(state=State.READY if ready else State.STANDBY)
