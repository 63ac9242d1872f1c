"""Checks equal bits and speed on one GPU, on all GPUs in one worker, and on a worker for each GPU over NCCL.

    python -m benchmarks.devices

It exits with 1 if the weights differ, and with 2 if there is no GPU. With --cpu it uses two logical CPU devices.
"""

import argparse
import os
import sys

import tensorflow as tf

from benchmarks.race import Contender, race, ratios, spread
from benchmarks.shapes import SHAPES
from virtualflow.backends.tensorflow import gpu_usability

VIRTUAL_NODES = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", choices=SHAPES, default="transformer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="use the CPU, also if there are GPUs")
    options = parser.parse_args()
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # The contenders share the GPUs' memory.
    gpus = len(tf.config.list_physical_devices("GPU"))
    if not gpus and not options.cpu:
        print(f"There is no GPU to use. {gpu_usability.obstacle()} Pass --cpu to run on the CPU.", file=sys.stderr)
        return 2
    count = min(gpus or 2, VIRTUAL_NODES)
    one, every = (["--one-gpu"], []) if gpus else (["--cores", 1], ["--cpu-devices", count])
    ours = ["--virtual-nodes", VIRTUAL_NODES, "--digest"]
    contenders = [Contender("model.fit, 1 device", [*one, *xla]) for xla in ([], ["--xla"])]
    contenders.append(Contender("1 device", [*ours, *one]))
    if count > 1:
        contenders.append(Contender(f"1 worker with {count} devices", [*ours, *every]))
        contenders.append(Contender(f"{count} workers", ours if gpus else [*ours, *one], count, "tensorflow"))

    best = list(race(options.workload, contenders, options.rounds).values())
    print(f"{options.workload}, on {f'{gpus} GPU(s)' if gpus else 'the CPU'}")
    for contender in best:
        times = f"{spread(contender.values(), 1000)} ms a step, ratio {spread(ratios(contender, best[0]))}"
        print(f"{contender.kind}: {times} {contender.results[-1].get('digest', '')[:16]}")
    equal = len({contender.results[-1]["digest"] for contender in best[1:]}) == 1
    print("The weights are equal, bit for bit." if equal else "The weights DIFFER.")
    return int(not equal)


if __name__ == "__main__":
    sys.exit(main())
