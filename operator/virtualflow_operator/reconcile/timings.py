"""Records how long a step takes at each size of the group, for the job's pool to plan with."""

import math
from datetime import timedelta

from virtualflow_api.messages import StepTiming
from virtualflow_api.status import Timing
from virtualflow_operator.reconcile.round import Round
from virtualflow_operator.reconcile.speeds import exchange_seconds, rounded, timings_of_group

MAX_TIMINGS = 12
# A timing is replaced seldom, and only by a clearly different one, so that noise costs no write and moves no grant.
LEAST_CHANGE = 0.1
LEAST_AGE = timedelta(seconds=60)


def record(round: Round) -> None:
    status, size = round.status, len(round.status.membership.members)
    if round.job.status.total_steps not in (None, status.total_steps):
        # This is another `fit` call, perhaps of another model. The current timing serves until a new one is in.
        status.timings = [timing.model_copy(update={"time": None}) for timing in status.timings[-1:]]
        status.node_seconds = None
    if not (timings := timings_of_group(round)):
        return
    types = _by_type(round, timings)
    if types.keys() - (status.node_seconds or {}).keys():
        status.node_seconds = types | (status.node_seconds or {})
    new, old = _timing(round, timings), next((timing for timing in status.timings if timing.workers == size), None)
    if old:
        ratio = new.step_seconds(round.spec.virtual_nodes, size) / old.step_seconds(round.spec.virtual_nodes, size)
        if abs(ratio - 1) < LEAST_CHANGE or (old.time and round.now < old.time + LEAST_AGE):
            return
    status.timings = [*(timing for timing in status.timings if timing is not old), new][-MAX_TIMINGS:]
    status.node_seconds = (status.node_seconds or {}) | types or None


def _by_type(round: Round, timings: list[StepTiming]) -> dict[str, float]:
    """Returns a node's time on each type of GPU. The fastest worker counts, as a slow one may be on a busy machine."""
    types = round.share.types if round.share else {}
    slowest_first = sorted(zip(round.members, timings, strict=True), key=lambda pair: -pair[1].node_seconds)
    return {types[member.id]: rounded(timing.node_seconds) for member, timing in slowest_first if member.id in types}


def _timing(round: Round, timings: list[StepTiming]) -> Timing:
    slowest = max(timings, key=lambda timing: timing.compute_seconds)
    exchange = exchange_seconds(timings)
    return Timing(
        workers=len(timings),
        node_seconds=rounded(max(1e-6, slowest.compute_seconds / math.ceil(round.spec.virtual_nodes / len(timings)))),
        exchange_seconds=rounded(exchange),
        other_seconds=rounded(max(0, slowest.step_seconds - slowest.compute_seconds - exchange)),
        time=round.timestamp,
    )
