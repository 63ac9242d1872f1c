"""Runs simulated histories of a job under faults, and names the seeds of those that go wrong."""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from testbed.simulation import old_bugs
from testbed.simulation.faults import KINDS
from testbed.simulation.history import History, Result


def run_quietly(bug: str | None, kinds: Sequence[str], seed: int) -> Result:
    with old_bugs.put_back(bug):
        return dataclasses.replace(History(seed, kinds).run(), trace=[])


def run_batch(seeds: range, processes: int, bug: str | None, kinds: Sequence[str]) -> int:
    started, counts, seconds, failed = time.monotonic(), Counter[str](), 0.0, 0
    # A process that is started in another way cannot import a package's __main__, and would not find `run_quietly`.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for result in pool.map(functools.partial(run_quietly, bug, kinds), seeds, chunksize=10):
            counts, seconds = counts + result.counts, seconds + result.seconds
            if result.violations:
                failed += 1
                print(f"seed {result.seed}: {result.violations[0].strip().splitlines()[-1]}")
                flags = [*(["--bug", bug] if bug else []), *(["--faults", *kinds] if kinds else [])]
                print("    python -m testbed.simulation --replay", result.seed, *flags, flush=True)
    stages = [name for name in counts if name.startswith("stage ")]
    effects = counts.keys() - {*KINDS, *stages}
    for title, names in {"Faults": counts.keys() & KINDS, "Their effects": effects, "Stages entered": stages}.items():
        print(title, *(f"{counts[name]:10}  {name.removeprefix('stage ')}" for name in sorted(names)), sep="\n")
    took = time.monotonic() - started
    print(f"{failed} of {len(seeds)} histories failed. {seconds / 3600:.1f} simulated hours took {took:.0f} s.")
    return int(failed > 0)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m testbed.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=10_000, help="how many (default 10000)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed of the first (default 0)")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: one for each core")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one history, and print all that happens")
    parser.add_argument("--faults", nargs="+", choices=KINDS, default=(), help="only these (default: any)")
    parser.add_argument("--bug", choices=old_bugs.BUGS, help="put back a bug that was mended")
    arguments = parser.parse_args(words)
    if arguments.histories < 1 or arguments.processes < 1:
        parser.error("--histories and --processes must be at least 1")
    if arguments.replay is None:
        seeds = range(arguments.first, arguments.first + arguments.histories)
        return run_batch(seeds, arguments.processes, arguments.bug, arguments.faults)
    with old_bugs.put_back(arguments.bug):
        result = History(arguments.replay, arguments.faults).run()
    print(*result.trace, "The history failed." if result.violations else "The history passed.", sep="\n")
    return int(bool(result.violations))


if __name__ == "__main__":
    sys.exit(main())
