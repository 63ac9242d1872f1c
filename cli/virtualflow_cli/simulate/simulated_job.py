"""Models how a job progresses on the GPUs that it is granted, and what it reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from virtualflow_api.status import Timing
from virtualflow_cli.simulate.trace import TraceJob
from virtualflow_operator.scheduling.claim import Claim, TypeClaim
from virtualflow_operator.scheduling.scaling_model import ScalingModel, uneven_seconds

REPORT_SECONDS = 30.0
"""A job runs this long before its speed and length are known, since it has to start and take a few steps."""
STEPS = 1000
"""Any number would do: a policy uses only the product of steps and their length."""


@dataclass
class JobRun:
    """The grants that one job got, from which its figures follow."""

    job: TraceJob
    grants: list[tuple[float, int]] = field(default_factory=list)
    """Each entry is a time and the job's GPUs from then on. The last is at its end, with zero GPUs."""

    @property
    def jct(self) -> float:
        """The job's completion time is counted from its arrival."""
        return self.grants[-1][0] - self.job.arrival_seconds

    @property
    def queueing(self) -> float:
        """The job queues from its arrival until its first start."""
        return self.grants[0][0] - self.job.arrival_seconds

    @property
    def gpu_seconds(self) -> float:
        return sum(gpus * (end - start) for (start, gpus), (end, _) in zip(self.grants, self.grants[1:], strict=False))


class SimulatedJob:
    """A job's true progress. The policy sees only `claim`, which holds what a live job would have reported."""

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
        self._joining: list[float] = []  # These are the times at which new workers begin to help, soonest first.
        self._time = self._ends = self._reports = self.next_event = math.inf
        self._rate = 0.0

    def advance(self, now: float) -> None:
        """Trains up to the time `now`, which must not be later than `next_event`."""
        if self._rate:
            self._left = max(0.0, self._left - (now - self._time) * self._rate)
            self._unreported -= now - self._time
        self._time = now
        if self.claim.scaling.measured:
            self.claim.steps_done = STEPS - self._left
            self.claim.steps_left = self._left if self._length_known else None

    def happen(self, now: float) -> bool:
        """Handles the job's next event. Returns whether the policy has to plan again."""
        must_replan = now >= min(self._ends, self._reports)
        if now >= self._reports:
            self.claim.scaling = self._scaling
        self.advance(now)
        if now >= self._ends:
            self.grant(0, now, 0)
        self._foresee(now)
        return must_replan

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
        """Works out the job's speed on the workers that help now, and when its next event is due."""
        self._joining = [time for time in self._joining if time > now]
        helping = self.claim.granted - len(self._joining)
        self._rate = 1 / self._step_seconds(helping, now) if helping else 0
        self._ends = now + self._left / self._rate if helping else math.inf
        self._reports = now + max(0, self._unreported) if helping and not self.claim.scaling.measured else math.inf
        self.next_event = min(self._ends, self._reports, *self._joining[:1])

    def _step_seconds(self, helping: int, now: float) -> float:
        return self._scaling.step_seconds(helping)


class MixedJob(SimulatedJob):
    """A job in a pool with several types of GPU.

    Its duration in the trace is that on the first type. Only the time for a virtual node depends on the type.
    """

    def __init__(
        self, name: str, job: TraceJob, report_seconds: float, lengths_known: bool, speeds: Mapping[str, float]
    ) -> None:
        super().__init__(name, job, report_seconds, lengths_known)
        self.claim.types = self.types = TypeClaim(dict.fromkeys(speeds, job.gpus))
        first = next(iter(speeds.values()))
        self._node_seconds = {type: max(1e-12, self._timing.node_seconds * first / s) for type, s in speeds.items()}
        self._helps_from: dict[str, list[float]] = {type: [] for type in speeds}

    def happen(self, now: float) -> bool:
        must_replan = super().happen(now)
        if self.claim.scaling.measured and self.claim.granted:
            known = self.types.node_seconds
            seen = {**known, **{type: self._node_seconds[type] for type, n in self._helping(now).items() if n}}
            timing = self._timing.model_copy(update={"node_seconds": min(seen.values())})
            self.types.node_seconds, self.claim.scaling = seen, ScalingModel(self.run.job.virtual_nodes, [timing])
            must_replan |= seen != known
        return must_replan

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
