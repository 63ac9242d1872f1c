"""Counts what a training step asks of the GPU, on the stand-in for NVIDIA's driver. It says nothing about time.

    python -m benchmarks.gpu_counts [--workloads NAME...] [--only LABEL...]

The interpreter must have TensorFlow's CUDA build. A step's counts come from the difference between a long run and a
short one.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPES
from benchmarks.turns import take_slot, with_the_others

ROOT = Path(__file__).parents[1]
STAND_IN = ROOT / "tools/gpu-stand-in/gpu-stand-in"
SHORT, LONG = 2, 10
WORKLOADS = ["mlp-3m", "cnn", "transformer", "embedding-sgd"]


@dataclass(frozen=True)
class Setup:
    """Describes one way to train a workload, which is one row of the table."""

    gpus: int = 1
    virtual_nodes: int = 0
    """With 0, stock Keras trains the model."""
    workers: int = 1
    xla: bool | None = None


SETUPS = {
    "model.fit": Setup(xla=True),
    "V=1": Setup(virtual_nodes=1),
    "V=8": Setup(virtual_nodes=8),
    "V=8, no XLA": Setup(virtual_nodes=8, xla=False),
    "Mirrored, 4 GPUs": Setup(gpus=4, xla=False),
    "V=8, 4 GPUs": Setup(gpus=4, virtual_nodes=8),
    "Mirrored, 2 GPUs": Setup(gpus=2, xla=False),
    "V=8, 2 workers": Setup(gpus=2, virtual_nodes=8, workers=2),
    "V=2, 2 workers": Setup(gpus=2, virtual_nodes=2, workers=2),
    "V=2, 2 workers, no XLA": Setup(gpus=2, virtual_nodes=2, workers=2, xla=False),
    "V=8, 3 workers": Setup(gpus=3, virtual_nodes=8, workers=3),
}


def read_counts(path: Path) -> Counter[str]:
    """Returns how often one process made each call, summed over all its GPUs."""
    counts: Counter[str] = Counter()
    for name, _, count in map(str.split, path.read_text().splitlines()):
        counts[name] += int(count)
    return counts


def summary(counts: dict[str, float]) -> dict[str, float]:
    def total(*parts: str) -> float:
        return sum(count for name, count in counts.items() if any(part in name for part in parts))

    return {
        # A product or a convolution is a launch too, whether XLA wrote its kernel or a library has one.
        "launches": total("LaunchKernel", "GraphLaunch", "gemm", "Gemm", "cudnnBackendExecute")
        + counts.get("cublasLtMatmul", 0),
        # XLA edits a graph's nodes when their buffers lie elsewhere than at its last launch.
        "graph edits": total("NodeSetParams", "BeginCapture"),
        "host waits": total("Synchronize", "copies_to_host"),
        "uploads": total("copies_from_host"),
        "NCCL calls": total("nccl_transfers"),
        "bytes copied": total("bytes_to_host", "bytes_from_host", "bytes_within_gpu", "bytes_between_gpus"),
    }


def observe(workload: str, label: str, order: bool = False) -> dict[str, Any]:
    """Returns the first process's `counts` for one step and, if asked, the `order` of that step's calls."""
    setup = SETUPS[label]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.gpu_counts", "--train", folder, workload, label]
        if setup.workers > 1:
            job = ["--dir", f"{folder}/run", "--replicas", setup.workers, "--virtual-nodes", setup.virtual_nodes]
            command = [sys.executable, "-m", "virtualflow_cli", "run", "--engine", "tensorflow", *job, "--", *command]
        command = [STAND_IN, "run", "--python", sys.executable, "--gpus", setup.gpus, "--counts", folder, *command]
        env = os.environ | {"PROCESSES": str(setup.workers), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        env |= {"GPU_STAND_IN_ORDER": "1"} if order else {}
        done = subprocess.run(list(map(str, command)), cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
        if done.returncode:
            raise RuntimeError(f"{workload}, {label} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return json.loads((Path(folder) / "step.json").read_text())


def count(workload: str, label: str) -> dict[str, float]:
    return summary(observe(workload, label)["counts"])


def last_step(path: Path) -> list[tuple[str, int]]:
    """Returns the last step's calls in order, as runs of launches and as transfers with their bytes.

    A step is what lies between two of the small transfers that end an exchange.
    """
    calls: list[tuple[str, int]] = []
    for name, amount in map(str.split, path.read_text().splitlines()):
        if name == "nccl_transfers":
            calls.append(("send", 0))
        elif name == "bytes_into_nccl":
            calls[-1] = "send", calls[-1][1] + int(amount)
        elif summary({name: 1})["launches"]:
            calls.append(("launch", 1 + (calls.pop()[1] if calls and calls[-1][0] == "launch" else 0)))
    runs = [list(run) for _, run in itertools.groupby(calls, lambda call: call[0] == "send" and call[1] < 1000)]
    return next(run for run in reversed(runs) if any(kind == "send" and size >= 1000 for kind, size in run))


def train(folder: Path, workload: str, setup: Setup) -> None:
    import tensorflow as tf

    import virtualflow as vf  # Stock Keras needs this too, to find the GPU with TensorFlow 2.21.0.
    from benchmarks import workloads
    from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask

    if setup.virtual_nodes:
        FitTask.prepare = with_the_others(FitTask.prepare, folder, take_slot(folder, 0))
        vf.init(xla=setup.xla)
    mirrored = setup.gpus > 1 and not setup.virtual_nodes
    with tf.distribute.MirroredStrategy().scope() if mirrored else contextlib.nullcontext():
        work = workloads.load(workload, **({} if setup.virtual_nodes else {"jit_compile": setup.xla}))

    def fit(steps: int) -> Counter[str]:
        rows = [index % len(work.x) for index in range(steps * work.batch_size)]
        options = {"x": work.x[rows], "y": work.y[rows], "batch_size": work.batch_size, "verbose": 0}
        path = folder / f"{os.getpid()}.txt"
        before = read_counts(path)
        vf.fit(work.model, virtual_nodes=setup.virtual_nodes, **options) if setup.virtual_nodes else work.model.fit(
            **options
        )
        return read_counts(path) - before

    fit(SHORT)
    short, long = fit(SHORT), fit(LONG)
    if not setup.virtual_nodes or vf.is_chief():
        counts = {name: (long[name] - short[name]) / (LONG - SHORT) for name in long}
        order = last_step(path) if (path := folder / f"{os.getpid()}.order").exists() else None
        (folder / "step.json").write_text(json.dumps({"counts": counts, "order": order}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=SHAPES, default=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS)[:8], metavar="LABEL")
    parser.add_argument("--order", action="store_true", help="print the order of a step's launches and transfers")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        folder, workload, label = options.train
        return train(Path(folder), workload, SETUPS[label])
    print(f"| Workload | Setup | {' | '.join(summary({}))} |")
    for workload in options.workloads:
        for label in options.only:
            seen = observe(workload, label, options.order)
            cells = " | ".join(f"{value:,.0f}" for value in summary(seen["counts"]).values())
            print(f"| `{workload}` | {label} | {cells} |", flush=True)
            if seen["order"]:
                print(
                    ", ".join(
                        f"{n} launches" if kind == "launch" else f"send {n / 1e6:.1f} MB" for kind, n in seen["order"]
                    )
                )


if __name__ == "__main__":
    main()
