"""Measures what `exact=True` costs against `exact=False`. `benchmarks.scaling` calculates the bytes for large jobs.

    python -m benchmarks.exactness

Bytes are what a worker sends in a step, as a multiple of the gradient's size.
"""

import argparse
import statistics

from benchmarks import workloads
from benchmarks.race import Contender, race, ratios, spread

WORKLOAD = "mlp-5m"
STEPS = 2
MEASURED = [(8, 1), (32, 1), (8, 2), (32, 2), (8, 3), (8, 4), (8, 8)]


def measure(virtual_nodes: int, workers: int, rounds: int) -> None:
    kinds = {"inexact": ["--inexact"], "exact": []}
    shared = ["--cores", 1, "--virtual-nodes", virtual_nodes, "--steps", STEPS]
    turn_bytes = 4 * workloads.MODELS[WORKLOAD]().count_params() * STEPS
    contenders = [Contender(kind, [*shared, *flags], workers, "tensorflow") for kind, flags in kinds.items()]
    cells = [
        f"{c.kind} {spread(c.values(), 1000)} ms, ratio {spread(ratios(c, contenders[0]))}, "
        f"{c.values('megabytes')[-1]:.0f} MB, bytes {statistics.median(c.values('bytes')) / turn_bytes:.2f}"
        for c in race(WORKLOAD, contenders, rounds).values()
    ]
    print(f"V = {virtual_nodes}, {workers} worker(s) | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for case in MEASURED:
        measure(*case, options.rounds)
