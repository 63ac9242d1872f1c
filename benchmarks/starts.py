"""Measures how soon a local job's newcomer trains, and what the job's controller costs. It needs an idle machine.

    python -m benchmarks.starts [--only newcomer controller] [--compiled] [--cold]

It uses the framework that is installed. A newcomer's time runs from the start of `virtualflow scale` to the end of its
first step in the group. It is compared with the time that `python SCRIPT` takes to the end of its first step.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.pauses import await_step
from benchmarks.race import spread
from testbed.local_job import NUMPY_SCRIPT, LocalJob
from virtualflow_cli.local.warm.client import COLD_START_VARIABLE

FRAMEWORK = "keras" if importlib.util.find_spec("tensorflow") else "torch"
SCRIPT = Path(__file__).with_name("start_scripts") / f"{FRAMEWORK}_script.py"
PATH = {"PYTHONPATH": str(Path(__file__).parents[1])}


def cold_start(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env, started = os.environ | PATH | {"TORCHINDUCTOR_CACHE_DIR": folder}, time.time()
        command = [sys.executable, SCRIPT, *arguments]
        with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as process:
            try:
                return await_step(Path(folder), 1)[1] - started
            finally:
                process.kill()


@contextlib.contextmanager
def running(workers: int, env: dict[str, str], **settings: object) -> Iterator[LocalJob]:
    with tempfile.TemporaryDirectory() as folder:
        job = LocalJob(folder, env=PATH | env | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}, **settings)
        try:
            job.start(workers).wait_training(workers)
            yield job
        finally:
            job.destroy()


def newcomer(job: LocalJob) -> float:
    started = time.time()
    job.scale(2)
    first = job.wait_training(2, steps=1).resizes[-1].step + 1
    seconds = await_step(job.path, first + 1)[first] - started
    job.scale(1)
    job.wait(lambda status: status.replicas == 1 and len(job.all_pids()) == 1, "the newcomer to leave")
    return seconds


def controller_share(workers: int, seconds: float) -> float:
    """Returns the share of a core that all but the workers take, from the moment at which the job trains."""
    with running(workers, {}, script=NUMPY_SCRIPT) as job:
        controller, theirs = psutil.Process(job.controller.pid), job.all_pids()
        ours = [each.pid for each in (controller, *controller.children(recursive=True)) if each.pid not in theirs]

        def used() -> float:
            threads = [path for pid in ours for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
            return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["newcomer", "controller"], default=["newcomer", "controller"])
    parser.add_argument("--compiled", action="store_true", help="use XLA or torch.compile")
    parser.add_argument("--cold", action="store_true", help="start workers cold, as pods do")
    parser.add_argument("--workers", type=int, nargs="+", default=[2], help="for the controller's share")
    parser.add_argument("--seconds", type=float, default=30, help="for the controller's share")
    options = parser.parse_args()

    if "newcomer" in options.only:
        arguments, env = ["compiled"] * options.compiled, {COLD_START_VARIABLE: "1"} if options.cold else {}
        with running(1, env, script=SCRIPT, arguments=arguments, virtual_nodes=2) as job:
            cold, joining = zip(*((cold_start(arguments), newcomer(job)) for _ in range(options.rounds)), strict=True)
        ratio = statistics.median(joining) / statistics.median(cold)
        print(f"{FRAMEWORK} | cold start {spread(cold)} s | newcomer {spread(joining)} s | ratio {ratio:.2f}")
    for workers in options.workers if "controller" in options.only else ():
        print(f"controller of {workers} workers | {controller_share(workers, options.seconds):.2%} of a core")


if __name__ == "__main__":
    main()
