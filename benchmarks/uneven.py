"""Times one worker on a full core with two that get 0.4 of a core each. It also times the search for a mapping.

    python -m benchmarks.uneven [--only workers mapping]

Workers are held back as a pod's CPU limit would, by cgroups, which needs root. It exits with 1 if digests differ.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.race import Contender, race, ratios, spread
from benchmarks.shapes import SHAPES
from testbed.local_job import wait_for
from virtualflow.core.mapping.best_mapping import Speed, best_mapping

VIRTUAL_NODES = 32
SETTLING_STEPS = 30
QUOTA, PERIOD = 40_000, 100_000


@contextlib.contextmanager
def cgroup(name: str) -> Iterator[Path]:
    root = Path("/sys/fs/cgroup")
    unified = (root / "cgroup.controllers").exists()
    (path := root / ("" if unified else "cpu") / f"virtualflow-{os.getpid()}-{name}").mkdir()
    try:
        limits = {"max": f"{QUOTA} {PERIOD}"} if unified else {"cfs_period_us": PERIOD, "cfs_quota_us": QUOTA}
        for key, value in limits.items():
            (path / f"cpu.{key}").write_text(str(value))
        yield path
    finally:
        wait_for(lambda: not (path / "cgroup.procs").read_text(), "the killed workers to end")
        path.rmdir()


def workers(workload: str, rounds: int, engine: str) -> bool:
    shared = ["--cores", 1, "--virtual-nodes", VIRTUAL_NODES, "--digest"]
    with contextlib.ExitStack() as stack:
        # Each process gets its own cgroup, since even a waiting one would use up some of another's share.
        held = [stack.enter_context(cgroup(str(index))) for index in range(5)]
        contenders = [
            Contender("fast alone", shared, 1, engine),
            Contender("slow alone", [*shared, "--cgroups", held[0]], 1, engine),
            Contender("even split", [*shared, "--unheld", 1, "--cgroups", *held[1:3], "--even"], 3, engine),
            Contender("balanced", [*shared, "--unheld", 1, "--cgroups", *held[3:]], 3, engine),
        ]
        race(workload, contenders, rounds, warm_ups=-(-SETTLING_STEPS // SHAPES[workload].steps))
    fast, slow, *together = contenders
    print(f"fast alone {spread(fast.values(), 1000)} ms | slow alone {spread(slow.values(), 1000)} ms")
    for group in together:
        of_fast, of_slow = ratios(group, fast), ratios(group, slow)
        of_sum = [1 / (one + 2 * other) for one, other in zip(of_fast, of_slow, strict=True)]
        print(
            f"{group.kind} {spread(group.values(), 1000)} ms | of the sum of speeds {spread(of_sum)} | "
            f"over fast alone {spread(ratios(fast, group))}"
        )
    digests = {contender.values("digest")[-1] for contender in contenders}
    print("digests:", *digests, flush=True)
    return len(digests) == 1


def mapping() -> None:
    chance = random.Random(0)
    for size, nodes in ((8, 256), (64, 256), (128, 256), (256, 256), (256, 1024), (256, 4096)):
        groups = [[Speed(chance.randint(10_000, 70_000)) for _ in range(size)] for _ in range(20)]
        calls = [partial(best_mapping, speeds, nodes, 5_000) for speeds in groups]
        times = [statistics.median(timeit.repeat(call, number=1, repeat=3)) for call in calls]
        print(f"mapping for {size} workers, V = {nodes}: {spread(times, 1000)} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["workers", "mapping"])
    parser.add_argument("--workload", choices=SHAPES, default="all-conv")
    parser.add_argument("--engine", choices=["tensorflow", "zeromq"], default="tensorflow")
    options = parser.parse_args()
    if options.only != "workers":
        mapping()
    if options.only != "mapping":
        sys.exit(not workers(options.workload, options.rounds, options.engine))
