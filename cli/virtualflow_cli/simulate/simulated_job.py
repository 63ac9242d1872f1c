"""A job in the simulator: how it progresses on what it is granted, and what it reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from virtualflow_api.status import Timing
from virtualflow_cli.simulate.trace import TraceJob
from virtualflow_operator.scheduling.claim import Claim, TypeClaim
from virtualflow_operator.scheduling.scaling_model import ScalingModel, uneven_seconds

REPORT_SECONDS = 30.0
"""How long a job runs before its speed and length are known: time to start, and to take a few steps."""
STEPS = 1000
"""Any number would do: a policy uses only the product of steps and their length."""


@dataclass
class JobRun:
    """What became of one job."""

    job: TraceJob
    grants: list[tuple[float, int]] = field(default_factory=list)
    """Each change of its GPUs, and when. The last is to zero, at its end."""

    @property
    def jct(self) -> float:
        return self.grants[-1][0] - self.job.arrival_seconds

    @property
    def queueing(self) -> float:
        """Until its first start."""
        return self.grants[0][0] - self.job.arrival_seconds

    @property
    def gpu_seconds(self) -> float:
        return sum(gpus * (end - start) for (start, gpus), (end, _) in zip(self.grants, self.grants[1:], strict=False))


class SimulatedJob:
    """The truth about a job, of which `claim` shows the policy a part."""

    def __init__(self, name: str, job: TraceJob, report_seconds: float, lengths_known: bool) -> None:
        self.run = JobRun(job)
        self.claim = Claim(
            name,
            job.arrival_seconds,
            job.priority,
            job.gpus,
            ScalingModel(job.virtual_nodes),
            job.min_gpus,
            since=job.arrival_seconds,
        )
        step, serial = job.duration_seconds / STEPS, job.serial_fraction
        node = step * (1 - serial) / math.ceil(job.virtual_nodes / job.gpus)
        timing = Timing(workers=1, node_seconds=node, exchange_seconds=0, other_seconds=step * serial)
        self._timing, self._scaling = timing, ScalingModel(job.virtual_nodes, [timing])
        self._left = float(STEPS)
        self._unreported = report_seconds
        self._length_known = lengths_known
        self._joining: list[float] = []  # When each new worker begins to help, soonest first.
        self._time = self._ends = self._reports = self.next_event = math.inf
        self._rate = 0.0

    def advance(self, now: float) -> None:
        """No further than `next_event`."""
        if self._rate:
            self._left = max(0.0, self._left - (now - self._time) * self._rate)
            self._unreported -= now - self._time
        self._time = now
        if self.claim.scaling.measured:
            self.claim.steps_done = STEPS - self._left
            self.claim.steps_left = self._left if self._length_known else None

    def happen(self, now: float) -> bool:
        """Takes its next event. Returns whether that is news to the policy."""
        news = now >= min(self._ends, self._reports)
        if now >= self._reports:
            self.claim.scaling = self._scaling
        self.advance(now)
        if now >= self._ends:
            self.grant(0, now, 0)
        self._foresee(now)
        return news

    def grant(self, gpus: int, now: float, grow_seconds: float) -> None:
        added = gpus - self.claim.granted
        self.advance(now)
        if added < 0:
            del self._joining[added:]
        elif self.run.grants:
            self._joining += [now + grow_seconds] * added
        self._note_grant(gpus, now)

    def _note_grant(self, gpus: int, now: float) -> None:
        if not (gpus and self.claim.granted):
            self.claim.since = now
        self.claim.granted = gpus
        self.run.grants.append((now, gpus))
        self._foresee(now)

    def _foresee(self, now: float) -> None:
        self._joining = [time for time in self._joining if time > now]
        helping = self.claim.granted - len(self._joining)
        self._rate = 1 / self._step_seconds(helping, now) if helping else 0
        self._ends = now + self._left / self._rate if helping else math.inf
        self._reports = now + max(0, self._unreported) if helping and not self.claim.scaling.measured else math.inf
        self.next_event = min(self._ends, self._reports, *self._joining[:1])

    def _step_seconds(self, helping: int, now: float) -> float:
        return self._scaling.step_seconds(helping)


class MixedJob(SimulatedJob):
    """In a pool with several types. Its duration is that on the first. Only its virtual nodes depend on the type."""

    def __init__(
        self, name: str, job: TraceJob, report_seconds: float, lengths_known: bool, speeds: Mapping[str, float]
    ) -> None:
        super().__init__(name, job, report_seconds, lengths_known)
        self.claim.types = self.types = TypeClaim(dict.fromkeys(speeds, job.gpus))
        first = next(iter(speeds.values()))
        self._node_seconds = {type: max(1e-12, self._timing.node_seconds * first / s) for type, s in speeds.items()}
        self._helps_from: dict[str, list[float]] = {type: [] for type in speeds}

    def happen(self, now: float) -> bool:
        news = super().happen(now)
        if self.claim.scaling.measured and self.claim.granted:
            known = self.types.node_seconds
            seen = {**known, **{type: self._node_seconds[type] for type, n in self._helping(now).items() if n}}
            timing = self._timing.model_copy(update={"node_seconds": min(seen.values())})
            self.types.node_seconds, self.claim.scaling = seen, ScalingModel(self.run.job.virtual_nodes, [timing])
            news |= seen != known
        return news

    def grant_types(self, types: Mapping[str, int], now: float, grow_seconds: float) -> None:
        self.advance(now)
        start = now + grow_seconds if self.run.grants else now
        for type, times in self._helps_from.items():
            count = types.get(type, 0)
            times[:] = times[:count] + [start] * (count - len(times))
        self._joining = sorted(time for times in self._helps_from.values() for time in times)
        self.types.granted = types
        self._note_grant(sum(types.values()), now)

    def _helping(self, now: float) -> dict[str, int]:
        return {type: sum(time <= now for time in times) for type, times in self._helps_from.items()}

    def _step_seconds(self, helping: int, now: float) -> float:
        counts, seconds = tuple(self._helping(now).values()), tuple(self._node_seconds.values())
        return uneven_seconds(self.run.job.virtual_nodes, counts, seconds) + self._timing.other_seconds
