"""Counts the bytes that a job sends, copies and checkpoints when it trains all weights, LoRA adapters or only a head.

python -m benchmarks.frozen
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.pauses import await_step, step_ends
from benchmarks.race import Contender, loopback_bytes

STEPS = 20


def measure(workload: str) -> list[float]:
    storage = {"checkpoint": {"claimName": "local"}}
    ours = Contender("job", ["--cores", 1, "--virtual-nodes", 2, "--log-steps"], engine="tensorflow", spec=storage)
    with tempfile.TemporaryDirectory() as name, ours.running(workload, folder := Path(name)):
        job = ours.job
        job.wait_training(1)
        job.folder.store.patch(replicas=2)
        job.wait_training(2)
        job.wait(lambda status: status.checkpoint_step, "a checkpoint")
        await_step(folder, first := max(step_ends(folder)) + 1)
        before = loopback_bytes()
        await_step(folder, first + STEPS)
        sent = (loopback_bytes() - before) / 2 / (max(step_ends(folder)) - first)
        checkpoint = max(path.stat().st_size for path in folder.rglob("*.vfckpt"))
        once = sum(path.stat().st_size for path in folder.rglob("*.vfarray"))
        copied = int((folder / "copied").read_text())
    trained = sum(4 * weight.numpy().size for weight in workloads.MODELS[workload]().trainable_weights)
    return [trained, sent, copied, checkpoint, once]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    print("| MB | Trainable weights | A worker sends in a step | A newcomer copies | A checkpoint | Stored once |")
    for each in ("mlp-25m", "mlp-25m-lora", "mlp-25m-head"):
        print(f"| `{each}` |", *(f"{size / 1e6:.2f} |" for size in measure(each)), flush=True)
