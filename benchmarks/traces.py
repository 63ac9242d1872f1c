"""Generates a trace for the simulator.

    python -m benchmarks.traces --jobs 20 --gpus 8 --load 1.5 --seed 3 > examples/pools/trace.csv

Jobs arrive at random, and their lengths are log-normal. The load is the GPU time that they ask for, at their full
demand, over what the pool has.
"""

import argparse
import csv
import math
import random
import sys

from virtualflow_cli.simulate.trace import COLUMNS, TraceJob

MEDIAN_SECONDS = 1800
DEMANDS = (1, 1, 2, 2, 4, 4, 8)


def generate(jobs: int, gpus: int, load: float, seed: int, spread: float = 1.0) -> list[TraceJob]:
    """Generates jobs. `spread` is the standard deviation of the logarithm of a job's length."""
    chance = random.Random(seed)
    demands = [demand for demand in DEMANDS if demand <= gpus]
    mean_work = MEDIAN_SECONDS * math.exp(spread**2 / 2) * sum(demands) / len(demands)
    trace, now = [], 0.0
    for index in range(jobs):
        demand = chance.choice(demands)
        job = TraceJob(
            name=f"job-{index}",
            arrival_seconds=round(now),
            priority=chance.choice([1, 5, 10]),
            gpus=demand,
            virtual_nodes=demand * chance.choice([1, 2, 4]),
            duration_seconds=math.ceil(chance.lognormvariate(math.log(MEDIAN_SECONDS), spread)),
            serial_fraction=round(chance.uniform(0, 0.7), 2) if demand > 1 else 0,
        )
        trace.append(job)
        now += chance.expovariate(load * gpus / mean_work)
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--load", type=float, default=1.2)
    parser.add_argument("--seed", type=int, default=0)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(COLUMNS)
    for job in generate(**vars(parser.parse_args())):
        values = (getattr(job, column) for column in COLUMNS)
        writer.writerow(int(value) if isinstance(value, float) and value.is_integer() else value for value in values)


if __name__ == "__main__":
    main()
