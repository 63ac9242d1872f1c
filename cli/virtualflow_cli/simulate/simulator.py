"""Replays a trace through a policy, from event to event. The policy sees only what a live job would have reported."""

import bisect
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from virtualflow_cli.simulate.simulated_job import REPORT_SECONDS, JobRun, MixedJob, SimulatedJob
from virtualflow_cli.simulate.trace import TraceJob
from virtualflow_operator.scheduling.claim import Claim, Plan, Policy, Supply


class NeverFits(Exception):
    """A job of the trace needs more GPUs than the pool can ever give it."""


def replay(
    trace: Sequence[TraceJob],
    policy: Policy,
    supply: Supply,
    report_seconds: float = REPORT_SECONDS,
    lengths_known: bool = True,
    speeds_of: Callable[[TraceJob], Mapping[str, float]] | None = None,
) -> list[JobRun]:
    """Returns the runs in the order of the trace. Without `lengths_known`, no job ever says how many steps it has.

    A supply with types needs `speeds_of`, which gives a job's true speed on each.
    """

    def simulated(name: str, job: TraceJob) -> SimulatedJob:
        settings = name, job, report_seconds, lengths_known
        return MixedJob(*settings, speeds_of(job)) if speeds_of else SimulatedJob(*settings)

    jobs = {(name := f"{index:09}"): simulated(name, job) for index, job in enumerate(trace)}
    most = supply.capacity if supply.mixing else max(supply.types.values())
    for job in jobs.values():
        if (least := policy.least(job.claim)) > most:
            raise NeverFits(
                f"job {job.run.job.name!r} can never fit: this policy starts it on no fewer than {least} GPUs, and "
                f"there are {most}{'' if supply.mixing else ' of one type'}."
            )
    arrivals = deque(sorted(jobs.values(), key=lambda job: job.claim.arrival))
    running: dict[str, SimulatedJob] = {}
    queue: list[Claim] = []
    review = math.inf
    while arrivals or running:
        now = min(
            [review, arrivals[0].claim.arrival if arrivals else math.inf, *[j.next_event for j in running.values()]]
        )
        must_replan = now >= review
        for job in [job for job in running.values() if job.next_event <= now]:
            must_replan |= job.happen(now)
            if not job.claim.granted:
                del running[job.claim.name]
        while arrivals and arrivals[0].claim.arrival <= now:
            bisect.insort(queue, arrivals.popleft().claim, key=policy.rank)
            must_replan = True
        if not must_replan:
            continue

        for job in running.values():
            job.advance(now)
        plan = policy.allocate([job.claim for job in running.values()], queue, supply, now)
        review = plan.review or math.inf
        for name, gpus in plan.workers.items():
            if gpus and name not in running:
                del queue[bisect.bisect_left(queue, policy.rank(jobs[name].claim), key=policy.rank)]
                running[name] = jobs[name]
        if supply.types and not plan.types:
            _place_blindly(plan, jobs, supply)
        for name, job in list(running.items()):
            if isinstance(job, MixedJob):
                if (types := plan.types.get(name, {})) != job.types.granted:
                    job.grant_types(types, now, supply.grow_seconds)
            elif (gpus := plan.workers.get(name, 0)) != job.claim.granted:
                job.grant(gpus, now, supply.grow_seconds)
            if not job.claim.granted:
                bisect.insort(queue, running.pop(name).claim, key=policy.rank)
    return [job.run for job in jobs.values()]


def _place_blindly(plan: Plan, jobs: Mapping[str, SimulatedJob], supply: Supply) -> None:
    """Chooses types for a policy that only counts GPUs. A job keeps its fastest, and grows into the fastest free."""
    order, free = sorted(supply.types, key=lambda type: -supply.speeds.get(type, 1)), Counter(supply.types)
    for growing in (False, True):
        for name, gpus in plan.workers.items():
            own, held = plan.types.setdefault(name, {}), jobs[name].claim.types
            for type in order:
                most = free[type] if growing else held.granted.get(type, 0) if held else 0
                if more := min(most, gpus - sum(own.values())):
                    own[type], free[type] = own.get(type, 0) + more, free[type] - more
