"""Reports each worker's share and speed, the time left, and why a job is slow."""

from collections.abc import Iterator

from virtualflow_api.messages import StepTiming
from virtualflow_operator.reconcile import history
from virtualflow_operator.reconcile.round import Round, report_of
from virtualflow_operator.reconcile.view import Worker

SLOW = "Slow"
# A cause is named from the first figure on, and until it falls to the second, so that noise costs no writes.
PART_OF_A_STEP = (0.5, 0.4)
SLOWDOWN = (1.6, 1.3)


def rounded(number: float) -> float:
    return float(f"{number:.3g}")


def speed_of(worker: Worker) -> float | None:
    timing = report_of(worker).step_timing
    return rounded(1 / timing.node_seconds) if timing else None


def timings_of_group(round: Round) -> list[StepTiming]:
    """Returns each member's timing in the current group, or an empty list unless all have reported one."""
    membership = round.status.membership
    timings = [
        timing for m in round.members if (timing := report_of(m).step_timing) and timing.number == membership.number
    ]
    return timings if len(timings) == len(membership.members) else []


def exchange_seconds(timings: list[StepTiming]) -> float:
    return min(timing.exchange_seconds for timing in timings) if len(timings) > 1 else 0


def record(round: Round) -> None:
    status, members = round.status, round.members
    if not members:
        status.seconds_left = None
        round.clear_condition(SLOW, "NotTraining")
    if round.ledger.change or [round.name(member) for member in members] != [entry.name for entry in status.workers]:
        return
    _follow_mapping(round)
    for entry, member in zip(status.workers, members, strict=True):
        entry.speed = speed_of(member) or entry.speed
    if timings := timings_of_group(round):
        steps = None if status.total_steps is None else max(0, status.total_steps - status.step)
        status.seconds_left = steps and min(2**53, int(steps * max(timing.step_seconds for timing in timings)))
    _explain(round, timings)


def _follow_mapping(round: Round) -> None:
    status = round.status
    for chief in round.among([status.membership.chief or 0]):
        remap, counts = report_of(chief).remap, [entry.virtual_nodes for entry in status.workers]
        if not remap or remap.number != status.membership.number or remap.counts == counts:
            return
        if (len(remap.counts), sum(remap.counts)) == (len(counts), sum(counts)):
            for entry, count in zip(status.workers, remap.counts, strict=True):
                entry.virtual_nodes = count
            history.note_mapping(round, remap.step)


def _explain(round: Round, timings: list[StepTiming]) -> None:
    if names := [round.name(standby) for standby in round.standbys]:
        message = (
            f"On standby, because the others would wait for even one virtual node: {', '.join(names[:10])}. A standby "
            "keeps timing virtual nodes, and returns when it can keep up. To try another node, delete its pod."
        )
        round.warn(SLOW, "Standby", message)
        return
    old = round.status.condition(SLOW)
    if not timings:
        if old and old.reason == "Standby":
            round.clear_condition(SLOW, "NoBottleneck")
        return
    for reason, figure, (start, end), message in _causes(timings):
        if figure > (end if old and old.reason == reason else start):
            round.set_condition(SLOW, True, reason, message)
            return
    round.clear_condition(SLOW, "NoBottleneck")


def _causes(timings: list[StepTiming]) -> Iterator[tuple[str, float, tuple[float, float], str]]:
    times = [timing.node_seconds for timing in timings]
    step = max(1e-6, *(timing.step_seconds for timing in timings))
    rest = max(timing.step_seconds - timing.compute_seconds - timing.exchange_seconds for timing in timings)
    yield (
        "UnevenWorkers",
        max(times) / min(times),
        SLOWDOWN,
        "Some workers are much slower than others. The mapping allows for that, and status.workers has their speeds.",
    )
    yield (
        "Exchange",
        exchange_seconds(timings) / step,
        PART_OF_A_STEP,
        "Exchanging gradients takes over 40% of a step. Fewer workers, or a faster network, may be faster.",
    )
    yield (
        "Overhead",
        rest / step,
        PART_OF_A_STEP,
        "Callbacks, waiting for input and the optimizer's update take over 40% of a step.",
    )
