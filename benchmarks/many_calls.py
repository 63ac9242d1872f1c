"""Measures whether a short `fit` gets dearer with the number of calls that a job has made before it.

    python -m benchmarks.many_calls [--workers 1 2] [--rounds N]

A job fits `tiny` for one epoch of four steps, over and over, and writes a checkpoint after each. The times are those
of all its workers from the end of a first call, which traces, so that the start does not flatter the ratio.

A machine's speed drifts by more than the difference that is sought. So a fixed piece of work is timed after each call,
and the last line has each 50 calls' processor time as it would be at the speed of the first 50.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.race import ROOT, spread
from benchmarks.turns import with_the_others
from testbed.local_job import LocalJob

FEW, MANY = 50, 500
STEPS, NODES = 4, 2


def make_calls(folder: Path) -> None:
    import virtualflow as vf
    from benchmarks import workloads
    from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask

    vf.init()
    FitTask.prepare = with_the_others(FitTask.prepare, folder, vf.worker_id())
    work, marks = workloads.load("tiny"), []
    x, y = work.x[: STEPS * work.batch_size], work.y[: STEPS * work.batch_size]
    fixed = 0.0
    for _ in range(1 + MANY):
        vf.fit(work.model, x, y, batch_size=work.batch_size, verbose=0)
        vf.is_chief()
        began = time.thread_time()
        sorted(map(str, range(20_000)))
        fixed += time.thread_time() - began
        marks.append(f"{time.process_time() - fixed} {time.perf_counter() - fixed} {fixed}\n")
    (folder / f"marks.{vf.worker_id()}").write_text("".join(marks))


def seconds_of_calls(workers: int) -> dict[str, tuple[float, float]]:
    """Returns the processor time and the wall time of the first few calls and of all."""
    with tempfile.TemporaryDirectory() as name:
        env = {"PYTHONPATH": str(ROOT), "PROCESSES": str(workers)}
        job = LocalJob(name, __file__, [name], NODES, "tensorflow", env)
        try:
            job.start(workers, slow=False).controller.wait()
            if len(paths := list(job.path.glob("marks.*"))) != workers:
                sys.exit(job.logs())
        finally:
            job.destroy()
        marks = [[tuple(map(float, line.split())) for line in path.read_text().splitlines()] for path in paths]

    def until(call: int, clock: int) -> list[float]:
        return [own[call][clock] - own[0][clock] for own in marks]

    def at_first_speed(calls: int) -> float:
        blocks = [np.diff(own[: calls + 1 : FEW], axis=0) for own in marks]
        return sum(float((each[:, 0] * each[0, 2] / each[:, 2]).sum()) for each in blocks)

    return {
        "processor time": (sum(until(FEW, 0)), sum(until(MANY, 0))),
        "wall time": (max(until(FEW, 1)), max(until(MANY, 1))),
        "processor time at one speed": (at_first_speed(FEW), at_first_speed(MANY)),
    }


def main(options: argparse.Namespace) -> None:
    for workers in options.workers:
        rounds = [seconds_of_calls(workers) for _ in range(options.rounds)]
        for clock in rounds[0]:
            few, many = zip(*(each[clock] for each in rounds), strict=True)
            ratio = spread([late / early for early, late in zip(few, many, strict=True)])
            times = f"{FEW} calls {spread(few)} s, {MANY} calls {spread(many)} s"
            print(f"{workers} worker(s), {clock}: {times}, ratio {ratio}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("folder", type=Path, nargs="?", help="for internal use")
    arguments = parser.parse_args()
    make_calls(arguments.folder) if arguments.folder else main(arguments)
