"""Keeping a group's mapping in step with its members' speeds.

Each member times its own work over a window of steps, then sends a summary with every exchange. Once all have sent one,
all review the same summaries after the same iteration, so they change the mapping together without the operator.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from virtualflow.core.mapping.best_mapping import Speed, best_mapping, fastest, step_time
from virtualflow.core.mapping.mapping import Mapping

WINDOW_STEPS = 5
WINDOW_SECONDS = 2.0
KEPT_STEPS = 40
"""While a member's speed holds, its summary rests on up to this many steps, and grows surer."""
LEAST_GAIN = 0.03
"""The part of a step that a new mapping must save: in the window that suggests it, and again in the next."""
FIRST_GAIN = 0.15
"""The part of a step that a group's first mapping must save. It is larger, since no second window confirms it."""
STEADY = 1.3
"""A window that differs from the steps before it by more than this factor shows a new speed."""
STANDBY_LOSS = 0.2
"""A worker is too slow if the others must wait this part of a step for it, even if it has only one node."""


class StepTimes(NamedTuple):
    """How many seconds one training step took, and how many of them went on virtual nodes and on the exchange."""

    compute: float
    exchange: float
    step: float


class TimingSummary(NamedTuple):
    """A member's times over a window of steps, in microseconds. It travels in the control words."""

    low: int = 0
    """A low estimate of the time of one round of virtual nodes that run side by side, or 0 while the window is open."""
    high: int = 0
    """A high estimate of the same time."""
    threads: int = 0
    rest: int = 0
    """What a step takes besides virtual nodes and the exchange."""
    exchange: int = 0


class Balancer:
    """One member's copy of the group's decisions about the mapping.

    Its group calls `note` after each training step, `hear` after each exchange, and `review` after each iteration.
    """

    def __init__(self, mapping: Mapping, rank: int, threads: int, exact: bool) -> None:
        self.mapping = mapping
        self.posted = TimingSummary()
        self.latest: tuple[object, TimingSummary] | None = None
        """The workload and the last summary that this member sent. The next group starts from it."""
        self.too_slow: set[int] = set()
        """The ranks that two reviews in a row found the group to be better off without."""
        self._rank = rank
        self._threads = threads
        self._exact = exact
        self._steps: list[StepTimes] = []
        self._rounds: deque[float] = deque(maxlen=KEPT_STEPS)
        self._transfer = 0
        self._seconds = 0.0
        self._workload: object = None
        self._heard: list[TimingSummary] = []
        self._suspects: set[int] = set()
        self._proposed: Mapping | None = None

    def note(self, times: StepTimes, workload: object) -> None:
        """Takes a training step's times. A new `workload` starts a new window, since its steps cannot be compared."""
        if workload != self._workload:
            self._workload = workload
            self._rounds.clear()
            self._open_window()
        if self.posted.low:
            return
        self._steps.append(times)
        self._seconds += times.step
        if len(self._steps) >= WINDOW_STEPS and self._seconds >= WINDOW_SECONDS:
            self.posted = self._summary()
            self.latest = workload, self.posted

    def hear(self, posts: Sequence[TimingSummary]) -> None:
        """Takes every member's summary, in the order of the ranks."""
        if all(post.low for post in posts):
            self._heard = list(posts)

    @property
    def is_due(self) -> bool:
        """Whether all members have sent a summary, so that `review` has something to go by."""
        return bool(self._heard)

    def review(self) -> bool:
        """Moves virtual nodes between the members if that pays, and returns whether the mapping has changed."""
        if not (heard := self._heard):
            return False
        self._open_window()
        # A move must pay even if the old mapping is judged by the members' good steps, and the new by their bad ones.
        hopeful = [Speed(member.low, member.threads, member.rest) for member in heard]
        wary = [Speed(member.high, member.threads, member.rest) for member in heard]
        old, nodes = self.mapping, self.mapping.virtual_nodes
        exchange = min(member.exchange for member in heard)  # Longer times include a wait for the slowest member.
        # A mapping that hides its transfers does not show what another's would cost, so that is forgotten only slowly.
        transfer = self._transfer = max(exchange // (old.depth + 1), self._transfer * 9 // 10) if self._exact else 0
        least_gain = LEAST_GAIN * (step_time(old, hopeful, 0) + exchange)

        def pays(mapping: Mapping) -> bool:
            return step_time(old, hopeful, transfer) - step_time(mapping, wary, transfer) >= least_gain

        suspects = _laggards(heard, nodes, exchange)
        self.too_slow, self._suspects = suspects & self._suspects, suspects
        new = fastest(wary, nodes) if suspects else best_mapping(wary, nodes, transfer)
        # A mapping that was fitted to one window's noise does not pay in the next.
        if suspects or (self._proposed and pays(self._proposed)):
            self.mapping, self._proposed = new, None
        else:
            self._proposed = new if pays(new) else None
        if self.mapping != old:
            self._rounds.clear()  # Under a CPU limit, a node's time depends on how many there are.
        return self.mapping != old

    def _open_window(self) -> None:
        self.posted, self._steps, self._seconds, self._heard = TimingSummary(), [], 0.0, []

    def _summary(self) -> TimingSummary:
        rounds = -(-self.mapping.counts[self._rank] // self._threads)
        low, high = self._estimates([times.compute / rounds for times in self._steps])
        rest = statistics.median(times.step - times.compute - times.exchange for times in self._steps)
        exchange = statistics.median(times.exchange for times in self._steps)
        low, high, rest, exchange = (max(1, round(1e6 * seconds)) for seconds in (low, high, rest, exchange))
        return TimingSummary(low, high, self._threads, rest, exchange)

    def _estimates(self, window: list[float]) -> tuple[float, float]:
        """Returns a low and a high estimate: quartiles at first, which near the median as more windows agree."""
        if self._rounds and not 1 / STEADY <= statistics.mean(window) / statistics.mean(self._rounds) <= STEADY:
            self._rounds.clear()
        self._rounds += window
        low, middle, high = statistics.quantiles(self._rounds, method="inclusive")
        doubt = (WINDOW_STEPS / len(self._rounds)) ** 0.5
        return middle - doubt * (middle - low), middle + doubt * (high - middle)


def first_mapping(timings: Sequence[TimingSummary | None], virtual_nodes: int, exact: bool) -> Mapping:
    """Returns a new group's mapping, from its members' times in earlier groups. A newcomer counts as their median."""
    even = (Mapping.aligned if exact else Mapping.even)(virtual_nodes, len(timings))
    if len(known := sorted((each for each in timings if each), key=lambda each: each.high / each.threads)) < 2:
        return even
    heard = [each or known[(len(known) - 1) // 2] for each in timings]
    hopeful = [Speed(member.low, member.threads, member.rest) for member in heard]
    wary = [Speed(member.high, member.threads, member.rest) for member in heard]
    transfer = min(member.exchange for member in heard) // 2 if exact else 0
    new = best_mapping(wary, virtual_nodes, transfer)
    return new if step_time(new, wary, transfer) <= (1 - FIRST_GAIN) * step_time(even, hopeful, transfer) else even


def _laggards(heard: Sequence[TimingSummary], virtual_nodes: int, exchange: int) -> set[int]:
    """Returns the ranks that slow the group. Only virtual nodes' times count, since a standby can time nothing else."""
    speeds = [Speed(member.high, member.threads) for member in heard]
    without = step_time(fastest(speeds, virtual_nodes, least=0), speeds, 0)
    margin = STANDBY_LOSS * (without + exchange + min(member.rest for member in heard))
    return {rank for rank, member in enumerate(heard) if member.low > without + margin}
