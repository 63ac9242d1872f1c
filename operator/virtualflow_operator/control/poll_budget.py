"""Limits on how often the operator asks for progress and stores it. They never delay what it must act on."""

from dataclasses import dataclass

MAX_SLOWDOWN = 10


@dataclass
class PollBudget:
    """The rates that all jobs' loops share, however many they are."""

    poll_seconds: float = 2.0
    """How long an agent may hold a poll when it has only progress to tell."""
    progress_seconds: float = 5.0
    """The least time between a job's status writes that only tell progress."""
    polls_per_second: float = 400
    progress_writes_per_second: float = 20
    links: int = 0
    """How many agents are being polled."""
    _next_turn: float = 0

    @property
    def slowdown(self) -> float:
        """The factor by which polls are held longer because there are so many."""
        return min(MAX_SLOWDOWN, max(1, self.links / self.poll_seconds / self.polls_per_second))

    def take_turn(self, now: float) -> float:
        """Returns the time from which the caller may store its progress once."""
        turn = max(self._next_turn, now)
        self._next_turn = turn + 1 / self.progress_writes_per_second
        return turn
