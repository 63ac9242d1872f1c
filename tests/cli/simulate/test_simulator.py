import dataclasses
import math

import pytest

from benchmarks.traces import generate
from virtualflow_cli.simulate.simulated_job import REPORT_SECONDS
from virtualflow_cli.simulate.simulator import NeverFits, replay
from virtualflow_cli.simulate.summary import summarize
from virtualflow_cli.simulate.trace import COLUMNS, TraceJob
from virtualflow_operator.scheduling.claim import Supply
from virtualflow_operator.scheduling.policies import POLICIES

# Name, arrival, priority, GPUs, virtual nodes, duration, serial fraction.
TWO = [
    TraceJob(**dict(zip(COLUMNS, row, strict=True))) for row in [("a", 0, 1, 4, 4, 100, 0), ("b", 20, 1, 2, 2, 40, 0.5)]
]


def test_priority_runs_jobs_whole_and_in_turn():
    figures = summarize(replay(TWO, POLICIES["priority"], Supply(4, 10)), 4)
    expected = {"makespan": 140, "median_jct": 110, "mean_jct": 110, "max_jct": 120, "median_queueing": 40}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["utilization"] == pytest.approx((4 * 100 + 2 * 40) / (4 * 140))


@pytest.mark.parametrize(("grow_seconds", "end"), [(0, 120), (10, 125), (1000, 180)])
def test_a_new_worker_holds_its_gpu_before_it_helps_but_a_first_start_is_free(grow_seconds, end):
    a, b = replay(TWO, POLICIES["fair"], Supply(4, grow_seconds))
    assert [gpus for _, gpus in a.grants] == [4, 2, 4, 0]
    assert (a.jct, b.jct) == pytest.approx((end, 40))


def test_a_job_that_can_never_fit_is_named():
    with pytest.raises(NeverFits, match=r"'a' can never fit.* 4 GPUs, and there are 3"):
        replay(TWO, POLICIES["priority"], Supply(3, 10))


@pytest.mark.parametrize("policy", POLICIES)
def test_every_job_does_exactly_its_work_within_the_capacity(policy):
    runs = replay(generate(80, 8, 2.0, seed=1), POLICIES[policy], Supply(8, 0))
    changes = []
    for run in runs:
        job, done, share = run.job, 0, math.ceil(run.job.virtual_nodes / run.job.gpus)
        for (start, gpus), (end, _) in zip(run.grants, run.grants[1:], strict=False):
            changes += [(start, gpus), (end, -gpus)]
            if gpus:
                parallel = (1 - job.serial_fraction) * math.ceil(job.virtual_nodes / gpus) / share
                done += (end - start) / (job.duration_seconds * (job.serial_fraction + parallel))
        assert done == pytest.approx(1) and run.queueing >= 0
    held = 0
    assert max(held := held + change for _, change in sorted(changes)) == 8


def test_a_policy_learns_nothing_of_a_job_before_it_has_run():
    first_start, seen = {}, set()

    def spy(running, queue, supply, now):
        for claim in [*running, *queue]:
            known = claim.scaling.measured or claim.steps_left is not None or claim.steps_done
            assert not known or now >= first_start[claim.name] + REPORT_SECONDS - 1e-6
            seen.add(bool(known))
        plan = POLICIES["efficient"].allocate(running, queue, supply, now)
        first_start.update({name: first_start.get(name, now) for name, workers in plan.workers.items() if workers})
        return plan

    replay(generate(60, 4, 2.0, seed=2), dataclasses.replace(POLICIES["efficient"], allocate=spy), Supply(4, 10))
    assert seen == {True, False}


@pytest.mark.parametrize("lengths_known", [True, False])
def test_efficient_beats_fair_and_fair_beats_priority_on_a_busy_trace(lengths_known):
    trace = generate(150, 16, 1.5, seed=3)
    mean = {
        name: summarize(replay(trace, policy, Supply(16, 10), lengths_known=lengths_known), 16)["mean_jct"]
        for name, policy in POLICIES.items()
    }
    assert mean["efficient"] < 0.9 * mean["fair"] < 0.9 * mean["priority"]
