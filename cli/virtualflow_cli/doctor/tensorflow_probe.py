"""Examines TensorFlow, the devices and their arithmetic, and writes the findings as JSON to the given file."""

import numpy as np
import tensorflow as tf

import virtualflow as vf
import virtualflow.backends.tensorflow.public
from virtualflow.backends.tensorflow import gpu_usability, memory_pools
from virtualflow.backends.tensorflow.devices import names as device_names
from virtualflow.backends.tensorflow.internals import versions
from virtualflow.core import processor, runtime
from virtualflow.core.cuda import presence
from virtualflow_cli.doctor.shared_checks import Finding, exact_product, write_findings


def frameworks() -> Finding:
    untested = versions.untested_versions()
    if missing := versions.missing_names():
        return "FAILED", "versions", f"these are missing: {', '.join(missing)}"
    return "ok", "versions", f"untested, but nothing is missing: {', '.join(untested)}" if untested else "supported"


def devices() -> Finding:
    if tf.config.get_visible_devices("GPU"):
        return "ok", "devices", runtime.current().executor.backend.devices.description
    if presence.seems_present():
        return (
            "FAILED",
            "devices",
            f"a GPU is present or named in the environment, but TensorFlow cannot use it. {gpu_usability.obstacle()}",
        )
    return "ok", "devices", f"{processor.cores()} CPU core(s); no GPU is visible"


def arithmetic(device: str) -> Finding:
    left, right, expected = exact_product()

    def product() -> tf.Tensor:
        return tf.nn.relu(tf.matmul(*operands))

    with tf.device(device):
        operands = tf.Variable(left), tf.Variable(right)
        results = {"with XLA": tf.function(product, autograph=False, jit_compile=True)(), "without XLA": product()}
    wrong = [name for name, result in results.items() if not np.array_equal(result, expected)]
    said = f"a matrix product is wrong {' and '.join(wrong)}" if wrong else "right, with and without XLA"
    return "FAILED" if wrong else "ok", f"arithmetic on {device.removeprefix('/device:')}", said


def main() -> None:
    memory_pools.leave_room_for_nccl()
    vf.init()
    findings = [frameworks(), devices(), *map(arithmetic, device_names())]
    write_findings(findings, len(tf.config.get_visible_devices("GPU")))


if __name__ == "__main__":
    main()
