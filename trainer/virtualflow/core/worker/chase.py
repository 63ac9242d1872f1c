"""A newcomer that is still passing finished calls, and watches whether it gains on its group."""

from dataclasses import dataclass

from virtualflow.core.group.peer_poll import PeerPoll
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.protocol.catching_up import Chase, group_should_wait
from virtualflow.core.protocol.journal import Journal
from virtualflow_api.messages import (
    CATCHING_UP,
    State,
)

LOOK_AHEAD_SECONDS = 2
LONG_CHASE_SECONDS = 60


@dataclass
class GroupChase:
    """Asks for the group to pause if this worker would not catch up with it otherwise."""

    clock: Clock
    machine: StateMachine
    poll: PeerPoll
    journal: Journal
    reporter: Reporter

    def __post_init__(self) -> None:
        self._first: Chase | None = None
        self._looked = 0.0

    def look_ahead(self, passed: int) -> None:
        """Is called before each finished call that this worker passes, with the number that it has passed."""
        life, now = self.machine.life, self.clock.now()
        if life.reported != State.STARTING or (self._first and now - self._looked < LOOK_AHEAD_SECONDS):
            return
        if self.poll.poll() is None:
            return
        chase = Chase(now, passed, len(self.journal.records))
        self._first, self._looked = (first := self._first or chase), now
        waits = group_should_wait(first, chase)
        if waits or now - first.seconds > LONG_CHASE_SECONDS:
            ending = "so the group pauses for it" if waits else "while the group trains on"
            message = f"Worker {life.worker} has to run the script's code between finished vf calls, {ending}."
            self.reporter.warn(CATCHING_UP, message)
        if waits:
            self.machine.handle(events.FellBehind())

    def end(self) -> None:
        """Is called when this worker reaches a call that the job has not finished."""
        self._first = None
        self.reporter.withdraw(CATCHING_UP)
