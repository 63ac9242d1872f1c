"""Examines the versions, the devices and their arithmetic, and writes the findings as JSON to the given file."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import virtualflow as vf
import virtualflow.backends.tensorflow.public
from virtualflow.backends.tensorflow import gpu_usability, memory_pools, numerics
from virtualflow.backends.tensorflow.devices import names as device_names
from virtualflow.backends.tensorflow.internals import versions
from virtualflow.core import processor, runtime
from virtualflow.core.comm.nccl_engine import NcclEngine, keep_on_loopback
from virtualflow.core.errors import EngineError

Finding = tuple[str, str, str]


def frameworks() -> Finding:
    untested = versions.untested_versions()
    if missing := versions.missing_names():
        return "FAILED", "versions", f"these are missing: {', '.join(missing)}"
    return "ok", "versions", f"untested, but nothing is missing: {', '.join(untested)}" if untested else "supported"


def devices() -> Finding:
    if tf.config.get_visible_devices("GPU"):
        return "ok", "devices", runtime.current().executor.backend.devices.description
    if gpu_usability.seems_present():
        return (
            "FAILED",
            "devices",
            f"a GPU is present or named in the environment, but TensorFlow cannot use it. {gpu_usability.obstacle()}",
        )
    return "ok", "devices", f"{processor.cores()} CPU core(s); no GPU is visible"


def arithmetic(device: str) -> Finding:
    # Products of small integers are exact, even in TF32.
    left, right = np.random.default_rng(0).integers(-8, 8, (2, 64, 64)).astype("float32")

    def product() -> tf.Tensor:
        return tf.nn.relu(tf.matmul(*operands))

    with tf.device(device):
        operands = tf.Variable(left), tf.Variable(right)
        results = {"with XLA": tf.function(product, autograph=False, jit_compile=True)(), "without XLA": product()}
    wrong = [name for name, result in results.items() if not np.array_equal(result, np.maximum(left @ right, 0))]
    said = f"a matrix product is wrong {' and '.join(wrong)}" if wrong else "right, with and without XLA"
    return "FAILED" if wrong else "ok", f"arithmetic on {device.removeprefix('/device:')}", said


def nccl() -> Finding:
    keep_on_loopback()
    engine = NcclEngine(runtime.current().executor.backend, lambda seconds: None, lambda: os._exit(1))
    credentials = engine.credentials()
    if "obstacle" in credentials:
        is_expected = "MIG" in credentials["obstacle"]
        return "skipped" if is_expected else "FAILED", "NCCL", f"this worker {credentials['obstacle']}"
    try:
        engine.form(1, 1, 0, engine.invite())
        engine.confirm()
        engine.release()
    except EngineError as error:
        return "FAILED", "NCCL", f"{credentials['version']}: {error}"
    return "ok", "NCCL", f"{credentials['version']} starts on the first GPU"


def main() -> None:
    memory_pools.leave_room_for_nccl()
    vf.init()
    count = len(tf.config.get_visible_devices("GPU"))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    steering = {name: value for name, value in sorted(os.environ.items()) if name.startswith(("NCCL_", "CUDA_"))}
    settings = numerics.describe() | steering | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    seen = {
        "settings": {name: value for name, value in settings.items() if value},
        "gpus": listed.split(",")[:count],
        "findings": [frameworks(), devices(), *map(arithmetic, device_names()), *([nccl()] if count else [])],
    }
    Path(sys.argv[1]).write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
