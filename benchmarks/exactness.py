"""What `exact=True` costs against `exact=False`: measured on TensorFlow's engine, and calculated for large jobs.

    python -m benchmarks.exactness [--only measured calculated]

Bytes are what a worker sends in a step, as a multiple of the gradient's size.
"""

import argparse
import statistics

import tensorflow as tf

from benchmarks import workloads
from benchmarks.race import Contender, race, ratios, spread
from virtualflow.engines.all_reduce import ALIGNMENT, AllReduce
from virtualflow.plan.mapping import Mapping

WORKLOAD = "mlp-5m"
STEPS = 2
MEASURED = [(8, 1), (32, 1), (8, 2), (32, 2), (8, 4), (8, 8)]
CALCULATED = [(8, 8), (24, 8), (64, 16), (64, 24), (256, 64), (256, 100), (256, 256), (4096, 256), (3000, 256)]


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


class Counter:
    """An engine that moves nothing, and counts the elements that a real one would send."""

    device = "/device:CPU:0"

    def __init__(self, size: int) -> None:
        self.size, self.sent = size, 0

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        self.sent += (self.size - 1) * rows.shape[1]
        return [rows[0]] * self.size

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        self.sent += (self.size - 1) * vector.shape[0]
        return [vector] * self.size


def calculate(virtual_nodes: int, workers: int) -> None:
    mapping = Mapping.even(virtual_nodes, workers)
    length = ALIGNMENT * workers  # So that nothing needs padding.
    all_reduce = AllReduce(engine := Counter(workers), mapping, 0)
    all_reduce.scatter([tf.zeros([length])] * len(all_reduce.blocks[0]), ())
    print(
        f"V = {virtual_nodes}, {workers} workers | ring {2 * (workers - 1) / workers:.2f} | "
        f"scatter {engine.sent / length:.2f} | gather {all_reduce.depth * (workers - 1)}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["measured", "calculated"])
    options = parser.parse_args()
    for case in MEASURED if options.only != "calculated" else ():
        measure(*case, options.rounds)
    for case in CALCULATED if options.only != "measured" else ():
        calculate(*case)
