"""Compares the pool policies in the simulator: on the traces that it is given, and on generated ones at several loads.

python -m benchmarks.pool_policies --trace FILE.csv GPUS [--trace ...]
python -m benchmarks.pool_policies --speed
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.traces import generate
from virtualflow_api.pool import GROW_SECONDS
from virtualflow_cli.simulate.simulator import replay
from virtualflow_cli.simulate.summary import summarize
from virtualflow_cli.simulate.trace import TraceJob, read_trace
from virtualflow_operator.scheduling.claim import Supply
from virtualflow_operator.scheduling.policies import POLICIES

LOADS = (0.6, 0.9, 1.2, 1.6, 2.2)
SEEDS = range(5)
JOBS, GPUS = 200, 16
TIMES = ("makespan", "median_jct", "mean_jct", "max_jct")


def figures(trace: list[TraceJob], policy: str, gpus: int, lengths_known: bool = True) -> dict[str, Any]:
    return summarize(replay(trace, POLICIES[policy], Supply(gpus, GROW_SECONDS), lengths_known=lengths_known), gpus)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def given(path: Path, gpus: int) -> None:
    print(f"\n{path.name} on {gpus} GPUs, in seconds and against priority")
    row("policy", *TIMES)
    trace = read_trace(path.read_bytes())
    results = {policy: figures(trace, policy, gpus) for policy in POLICIES}
    results["efficient, lengths unknown"] = figures(trace, "efficient", gpus, lengths_known=False)
    for policy, own in results.items():
        row(policy, *(f"{own[key]:,.0f} ({own[key] / results['priority'][key] - 1:+.0%})" for key in TIMES))


def generated() -> None:
    print(f"\n{JOBS} generated jobs on {GPUS} GPUs, against fair: the mean (and range) over {len(SEEDS)} seeds")
    row(
        "load",
        "priority: mean",
        "efficient: mean",
        "median",
        "max",
        "mean at priority 1 / 5 / 10",
        "lengths unknown",
        "equal priorities",
    )
    for load in LOADS:
        traces = [generate(JOBS, GPUS, load, seed) for seed in SEEDS]
        results = {policy: [figures(trace, policy, GPUS) for trace in traces] for policy in POLICIES}
        fair, efficient = results["fair"], results["efficient"]
        blind = [figures(trace, "efficient", GPUS, lengths_known=False) for trace in traces]
        equal = [[job.model_copy(update={"priority": 1}) for job in trace] for trace in traces]
        means = ratios(efficient, fair, "mean_jct")
        by_priority = [[run["mean_jct_by_priority"] for run in runs] for runs in (efficient, fair)]
        row(
            load,
            mean(ratios(results["priority"], fair, "mean_jct")),
            f"{mean(means)} ({min(means):.2f} to {max(means):.2f})",
            mean(ratios(efficient, fair, "median_jct")),
            mean(ratios(efficient, fair, "max_jct")),
            " / ".join(mean(ratios(*by_priority, priority)) for priority in ("1", "5", "10")),
            mean(ratios(blind, fair, "mean_jct")),
            mean(ratios(*([figures(t, policy, GPUS) for t in equal] for policy in ("efficient", "fair")), "mean_jct")),
        )


def ratios(runs: list[dict[str, Any]], baselines: list[dict[str, Any]], key: str) -> list[float]:
    return [run[key] / baseline[key] for run, baseline in zip(runs, baselines, strict=True)]


def mean(values: list[float]) -> str:
    return f"{statistics.fmean(values):.2f}"


def speed() -> None:
    print("Seconds to replay 10,000 generated jobs")
    row("GPUs", "load", *POLICIES)
    for gpus, load in ((8, 3), (64, 1.2), (256, 1.2), (256, 3)):
        trace, seconds = generate(10_000, gpus, load, seed=0), []
        for policy in POLICIES:
            started = time.monotonic()
            figures(trace, policy, gpus)
            seconds.append(f"{time.monotonic() - started:.1f}")
        row(gpus, load, *seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", nargs=2, action="append", default=[], metavar=("FILE", "GPUS"))
    parser.add_argument("--speed", action="store_true", help="time the simulator instead")
    arguments = parser.parse_args()
    if arguments.speed:
        return speed()
    for path, gpus in arguments.trace:
        given(Path(path), int(gpus))
    generated()


if __name__ == "__main__":
    main()
