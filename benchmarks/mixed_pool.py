"""Simulates the mean job completion time on 4 V100, 8 P100 and 16 K80, with and without mixing types in a job.

    python -m benchmarks.mixed_pool SPEEDS.csv [--wide]

Each generated job gets a row of the speed table at random. The load is the time asked for on V100s, over what the
pool's GPUs are worth in V100s.
"""

import argparse
import csv
import random
import statistics
from pathlib import Path

from benchmarks.pool_policies import SEEDS, row
from benchmarks.traces import generate
from virtualflow_api.pool import GROW_SECONDS
from virtualflow_cli.simulate.simulator import replay
from virtualflow_cli.simulate.speed_table import SpeedTable
from virtualflow_cli.simulate.trace import TraceJob
from virtualflow_operator.scheduling.claim import Supply
from virtualflow_operator.scheduling.policies import POLICIES

TYPES = {"v100": 4, "p100": 8, "k80": 16}
LOADS = (0.1, 0.25, 0.5, 0.75, 1, 1.5)
JOBS = 100


def trace_of(path: Path, table: SpeedTable, load: float, seed: int, wide: bool) -> list[TraceJob]:
    rows, chance = list(csv.DictReader(path.read_text().splitlines())), random.Random(seed)
    gpus = sum(TYPES.values())
    worth = sum(count * table.usual[type] for type, count in TYPES.items())
    trace = []
    for job in generate(JOBS, gpus, load * worth / gpus, seed):
        model = chance.choice(rows)
        update = {"model": model["model"], "batch_size": float(model["batch_size"])}
        if wide:
            update |= {"gpus": gpus, "virtual_nodes": 8 * gpus, "serial_fraction": chance.uniform(0, 0.2)}
            update["duration_seconds"] = job.duration_seconds * job.gpus / gpus
        trace.append(job.model_copy(update=update))
    return trace


def mean_jct(trace: list[TraceJob], table: SpeedTable, policy: str, mixing: bool) -> float:
    supply = Supply(sum(TYPES.values()), GROW_SECONDS, TYPES, table.usual, mixing)
    return statistics.fmean(run.jct for run in replay(trace, POLICIES[policy], supply, speeds_of=table.of))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speeds", type=Path)
    parser.add_argument("--wide", action="store_true", help="each job can use the whole pool, and scales well")
    options = parser.parse_args()
    table = SpeedTable(options.speeds.read_bytes(), list(TYPES))
    row("load", "one type a job", "mixed", "gain (range)", "fair, blind to types")
    for load in LOADS:
        traces = [trace_of(options.speeds, table, load, seed, options.wide) for seed in SEEDS]
        ways = [("efficient", False), ("efficient", True), ("fair", True)]
        single, mixed, blind = ([mean_jct(trace, table, *way) for trace in traces] for way in ways)
        gains = [1 - ours / theirs for ours, theirs in zip(mixed, single, strict=True)]
        single_mean, mixed_mean, blind_mean = (f"{statistics.fmean(times):,.0f}" for times in (single, mixed, blind))
        gain = f"{statistics.fmean(gains):.0%} ({min(gains):.0%} to {max(gains):.0%})"
        row(load, single_mean, mixed_mean, gain, blind_mean)


if __name__ == "__main__":
    main()
