"""Measures the training time lost to resizes, kills and checkpoints. It needs an idle machine with two cores or more.

    python -m benchmarks.pauses [--only resizes grows gap checkpoints] [--workloads NAME...] [--horovod-python PATH]

What is lost is how much longer the steps around an event took than those after it, so slow first steps count too.
`grows` is a part of `resizes`. `gap` is the longest time between two steps around a grow, against a cold start.
"""

import argparse
import mmap
import os
import shlex
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import horovod_peer
from benchmarks.race import Contender, spread
from benchmarks.shapes import SHAPES
from testbed.local_job import wait_for

SETTLING_STEPS = 3
USUAL_STEPS = 4
FRESH = "memory first touched"


def step_ends(folder: Path) -> dict[int, float]:
    ends: dict[int, float] = {}
    for path in folder.glob("steps.*"):
        for number, moment in map(str.split, path.read_text().split("\n")[:-1]):
            ends[int(number)] = max(float(moment), ends.get(int(number), 0))
    return ends


def await_step(folder: Path, step: int) -> dict[int, float]:
    return wait_for(lambda: ends if step in (ends := step_ends(folder)) else None, f"step {step}")


def time_lost(folder: Path, step: int, settling: int = SETTLING_STEPS) -> float:
    settled = step + settling
    ends = await_step(folder, settled + USUAL_STEPS)
    usual = statistics.median(ends[later + 1] - ends[later] for later in range(settled, settled + USUAL_STEPS))
    return ends[settled] - ends[step] - settling * usual


def time_lost_before(folder: Path, asked: int, joined: int) -> float:
    """Returns the time that a member lost while a newcomer, which shares its machine, started and caught up."""
    ends = step_ends(folder)
    usual = statistics.median(ends[step + 1] - ends[step] for step in range(asked - USUAL_STEPS, asked))
    return ends[joined] - ends[asked] - (joined - asked) * usual


def usage_lost(folder: Path, first: int, last: int, usual_from: int) -> tuple[float, float]:
    """Returns the most processor seconds, and megabytes of page faults, that any worker took for these steps.

    The seconds are those beyond the worker's usual steps, which follow step `usual_from`.
    """
    seconds, faults = [], []
    for path in folder.glob("usage.*"):
        rows = map(str.split, path.read_text().split("\n")[:-1])
        used = {int(step): (float(busy), int(count)) for step, busy, count in rows}
        if used.keys() >= {first, last, *(later := range(usual_from, usual_from + USUAL_STEPS))}:
            usual = statistics.median(used[step][0] - used[step - 1][0] for step in later[1:])
            seconds.append(used[last][0] - used[first][0] - (last - first) * usual)
            faults.append(used[last][1] - used[first][1])
    return max(seconds), max(faults) * mmap.PAGESIZE / 1e6


def cold_start(workload: str) -> float:
    """Returns the time from the start of a Keras process to the end of its first step."""
    with tempfile.TemporaryDirectory() as name:
        began = time.time()
        with Contender("stock", ["--cores", 1, "--log-steps"]).running(workload, folder := Path(name)):
            return await_step(folder, 1)[1] - began


def stock_restarts(workload: str, rounds: int) -> tuple[list[float], list[float]]:
    """Returns the time that a Keras process loses by saving and restarting, and how much of it is `save_weights`."""
    lost, saving, step = [], [], 0
    stock = Contender("stock", ["--cores", 1, "--log-steps"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for life in range(rounds + 1):
            with stock.running(workload, folder):
                lost += [time_lost(folder, step)] if life else []
                await_step(folder, step + 2)
                (folder / "stop").touch()
                stock.started[0].wait(120)
            number, seconds = (folder / "stop").read_text().split()
            (folder / "stop").unlink()
            step = int(number)
            saving.append(float(seconds))
    return lost, saving


def resizes(
    workload: str, engine: str, rounds: int, only_grows: bool = False, virtual_nodes: int = 8
) -> dict[str, list[float]]:
    """Measures a grow, a shrink and a kill between one worker and two, with a core for each."""
    lost = defaultdict(list)
    ours = Contender("job", ["--cores", 1, "--virtual-nodes", virtual_nodes, "--log-steps"], engine=engine)
    with tempfile.TemporaryDirectory() as name, ours.running(workload, folder := Path(name)):
        job = ours.job

        def resize(kind: str, workers: int, without: list[int]) -> None:
            asked, asked_at = max(step_ends(folder)), time.time()
            job.folder.store.patch(replicas=workers)
            step = job.wait_training(workers, without, steps=1).resizes[-1].step
            lost[kind].append(time_lost(folder, step))
            if kind == "grow":
                ends, settled = step_ends(folder), step + SETTLING_STEPS
                seconds, megabytes = usage_lost(folder, step, settled, usual_from=settled)
                lost["processor time of a grow"].append(seconds)
                lost[FRESH].append(megabytes)
                lost["before a grow"].append(time_lost_before(folder, asked, step))
                lost["longest gap"].append(max(ends[each + 1] - ends[each] for each in range(asked, settled)))
                lost["until the newcomer has trained"].append(ends[step + 1] - asked_at)
                lost["step alone"].append((ends[asked] - ends[asked - USUAL_STEPS]) / USUAL_STEPS)

        job.wait_training(1)
        await_step(folder, 1 + USUAL_STEPS)
        for left in reversed(range(rounds)):
            resize("grow", 2, [])
            if left or not only_grows:
                resize("shrink", 1, [])
            if not only_grows:
                resize("grow", 2, [])
                job.kill(chief := job.chief)
                job.wait(lambda status, lost=chief: status.membership.chief != lost, "the loss to be noticed")
                resize("kill", 1, [chief])
    return lost


def horovod_resizes(workload: str, python: str, rounds: int) -> dict[str, list[float]]:
    """Measures the same events under Elastic Horovod, afresh in each round, since it never reuses a crashed host."""
    lost = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as name:
            for kind, seconds in _horovod_round(workload, python, Path(name)):
                lost[kind].append(seconds)
    return lost


def _horovod_round(workload: str, python: str, folder: Path) -> Iterator[tuple[str, float]]:
    def offer(workers: int) -> None:
        (folder / "hosts.new").write_text("".join(f"{host}:1\n" for host in ("localhost", "127.0.0.1")[:workers]))
        (folder / "hosts.new").rename(folder / "hosts")

    def await_group(workers: int) -> float:
        path = folder / f"formed.{workers}"
        step = int(wait_for(lambda: path.exists() and path.read_text(), f"Horovod's group of {workers}"))
        path.unlink()
        return time_lost(folder, max(step, 1))

    offer(1)
    discovery = f"--host-discovery-script=cat {shlex.quote(str(folder / 'hosts'))}"
    program = horovod_peer.launcher(python, "--num-proc=1", "--min-num-proc=1", "--max-num-proc=2", discovery)
    with Contender("Horovod", ["--log-steps"], program=program, launches=True).running(workload, folder):
        await_group(1)
        [first] = folder.glob("steps.*")
        for kind, workers in (("grow", 2), ("shrink", 1), ("grow", 2)):
            offer(workers)
            yield kind, await_group(workers)
        os.kill(int(first.suffix[1:]), signal.SIGKILL)
        yield "kill", await_group(1)


def checkpoints(workload: str, virtual_nodes: int, rounds: int) -> list[float]:
    """Measures the checkpoints of one worker on two cores. One virtual node leaves a core spare, as on a GPU's host."""
    flags = ["--cores", 2, "--virtual-nodes", virtual_nodes, "--log-steps"]
    ours = Contender("job", flags, engine="zeromq", spec={"checkpoint": {"claimName": "local", "everySeconds": 12}})
    lost, step = [], None
    with tempfile.TemporaryDirectory() as name, ours.running(workload, folder := Path(name)):
        for _ in range(rounds):
            step = ours.job.wait(
                lambda status, last=step: status.checkpoint_step != last, "a checkpoint"
            ).checkpoint_step
            lost.append(time_lost(folder, step, settling=max(step_ends(folder)) + 1 - step))
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    kinds = ["resizes", "gap", "checkpoints"]
    parser.add_argument("--only", nargs="+", choices=[*kinds, "grows"], default=kinds)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=["cnn", "transformer", "mlp-5m", "mlp-50m"])
    parser.add_argument("--engines", nargs="+", default=["zeromq", "tensorflow"])
    parser.add_argument("--horovod-python", help="a Python that has Horovod, built with Gloo and TensorFlow")
    options = parser.parse_args()

    def cell(kind: str, seconds: list[float], baseline: list[float]) -> str:
        if kind == FRESH:
            return f"{kind} {spread(seconds)} MB"
        return f"{kind} {spread(seconds)} s, ratio {statistics.median(seconds) / statistics.median(baseline):.3f}"

    if "gap" in options.only:
        cold = [cold_start("mlp-40m") for _ in range(options.rounds)]
        for engine in options.engines:
            cells = [cell(*item, cold) for item in resizes("mlp-40m", engine, options.rounds, True, 2).items()]
            print(f"mlp-40m, {engine} | cold start {spread(cold)} s | {' | '.join(cells)}", flush=True)
    for workload in options.workloads if options.only != ["gap"] else ():
        restart, saving = stock_restarts(workload, options.rounds)
        measure = partial(resizes, workload, only_grows="resizes" not in options.only)
        contenders = {engine: partial(measure, engine) for engine in options.engines}
        if options.horovod_python:
            contenders["Horovod"] = partial(horovod_resizes, workload, options.horovod_python)
        for name, measure in contenders.items() if {"resizes", "grows"} & {*options.only} else ():
            cells = [cell(*item, restart) for item in measure(options.rounds).items()]
            print(f"{workload}, {name} | restart {spread(restart)} s | {' | '.join(cells)}", flush=True)
        if "checkpoints" in options.only and workload == "mlp-50m":
            cells = [cell(f"V = {nodes}", checkpoints(workload, nodes, options.rounds), saving) for nodes in (1, 2)]
            print(f"{workload}, checkpoint | save_weights {spread(saving)} s | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
