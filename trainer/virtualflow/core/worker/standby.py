"""A worker that would only slow its group: it follows the job from outside, and times itself until it could keep up."""

from virtualflow.core.call import Call
from virtualflow.core.group.peer_poll import PeerPoll
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.mapping.balancer import STANDBY_LOSS
from virtualflow.core.protocol import events
from virtualflow.core.protocol.journal import Journal
from virtualflow_api.messages import State, StepTiming

DRY_RUN_NODES = 3
DRY_RUN_SECONDS = 0.5
"""A dry run lasts long enough to use up the burst that a CPU limit allows."""
REST_SECONDS = 1.0
MAX_REST_SECONDS = 60.0
FORGIVEN_SECONDS = 600.0


class Standby:
    """Times dry runs, and reports the worker ready when it could keep up with the group."""

    def __init__(self, clock: Clock, machine: StateMachine, poll: PeerPoll, journal: Journal) -> None:
        self.timing: StepTiming | None = None
        """The timing of its last dry run."""
        self._clock = clock
        self._machine = machine
        self._poll = poll
        self._journal = journal
        self._returns: list[float] = []
        self._not_before = 0.0

    def step_out(self) -> None:
        # Dry runs can flatter a worker. One that is sent out again and again stays out for longer each time.
        now = self._clock.now()
        self._returns = [moment for moment in self._returns if moment > now - FORGIVEN_SECONDS]
        self._not_before = now + min(MAX_REST_SECONDS, REST_SECONDS * (4 ** len(self._returns) - 1))

    def follow(self, call: Call) -> None:
        """Returns when this worker is a standby no more, or the job has finished the call."""
        while self._machine.life.is_standby:
            status = self._poll.poll()
            if self._journal.has_finished(call.index):
                return
            if status and call.trained_model is not None and self._clock.now() >= self._not_before:
                self._try(call, status.timings)
            self._machine.wait_until(lambda life: not life.is_standby, REST_SECONDS)
        self.timing = None
        self._returns.append(self._clock.now())

    def _try(self, call: Call, timings: list[StepTiming]) -> None:
        machine, now = self._machine, self._clock.now
        if not timings or len(timings) < len(machine.life.newest.members):
            return
        started, nodes = now(), 0
        while machine.life.is_standby and (nodes < DRY_RUN_NODES or now() - started < DRY_RUN_SECONDS):
            call.task.dry_run()
            nodes += 1
        if not machine.life.is_standby:
            return
        seconds = (now() - started) / nodes
        self.timing = StepTiming(
            number=0, virtual_nodes=1, compute_seconds=seconds, exchange_seconds=0, step_seconds=seconds
        )
        # Well inside the loss that sent it out, so that it does not come and go.
        keeps_up = seconds <= max(each.compute_seconds + STANDBY_LOSS / 4 * each.step_seconds for each in timings)
        if keeps_up and machine.life.reported != State.READY:
            call.task.prepare(lambda: self._poll.data_position(call.index))
        machine.handle(events.DryRunEnded(keeps_up))
