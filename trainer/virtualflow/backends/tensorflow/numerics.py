"""The settings that decide a computation's bits, and the devices that it runs on."""

import functools
import hashlib
import math
import os
import platform
from collections import Counter
from pathlib import Path

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_context import set_determinism
from virtualflow.backends.tensorflow.internals.tf_sums import fix_order_of_sums
from virtualflow.core.cuda import versions
from virtualflow.core.errors import FatalError
from virtualflow_api import __version__

_VECTOR_FLAGS = ("avx", "amx", "fma", "sse", "asimd", "sve", "bf16", "i8mm")
_CPU_VARIABLES: tuple[str, ...] = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_GPU_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
    "TF_CUDNN_WORKSPACE_LIMIT_IN_MB",
    "TF_USE_CUBLASLT",
)
_XLA_VARIABLES = ("TF_XLA_FLAGS", "XLA_FLAGS")
# With the first two, XLA takes the first deterministic kernel that works, and not the one that it timed fastest.
# Level 0 would skip that search in older releases, and leave cuDNN's algorithm 0, which is not deterministic.
# Untuned, Triton's matrix products would take one tiling for all shapes, so those are left to cuBLAS.
_EXACT_GPU_FLAGS = (
    "--xla_gpu_deterministic_ops=true",
    "--xla_gpu_exclude_nondeterministic_ops=true",
    "--xla_gpu_autotune_level=1",
    "--xla_gpu_enable_triton_gemm=false",
)

_xla = ""


def configure(exact: bool, xla: bool | None = None) -> None:
    """Fixes how TensorFlow computes. Must run before its first operation."""
    global _xla
    if keras.backend.backend() != "tensorflow":
        raise FatalError(f"Keras is using {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    threads = tf.config.threading
    try:
        # The thread count changes the bits, so it cannot follow the machine. Virtual nodes fill the cores instead.
        threads.set_intra_op_parallelism_threads(threads.get_intra_op_parallelism_threads() or 1)
    except RuntimeError:
        raise FatalError(
            "vf.init() came after TensorFlow had started. Call it first, before making a tensor, dataset or model."
        ) from None
    set_determinism(exact)
    fix_order_of_sums(exact)
    if not tf.config.get_visible_devices("GPU"):
        _pool_tensor_memory()
    _xla = "" if xla is None else str(xla)
    if exact and tf.config.get_visible_devices("GPU"):
        given = [flag for flag in os.environ.get("XLA_FLAGS", "").split(" ") if flag and flag not in _EXACT_GPU_FLAGS]
        os.environ["XLA_FLAGS"] = " ".join([*given, *_EXACT_GPU_FLAGS])  # Of two values, the last counts.


def _pool_tensor_memory() -> None:
    """malloc gives large tensors back to the kernel, and faulting them in again can take a third of a step."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 30))  # The pool grows on demand. Its default is 64 GB.


def devices() -> list[str]:
    """This worker's GPUs, or else its CPU devices."""
    kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return [f"/device:{kind}:{index}" for index in range(len(tf.config.list_logical_devices(kind)))]


def cores() -> int:
    """How many cores this process may keep busy, given its affinity and its container's CPU limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(count, math.ceil(quota / period))
    return count


def describe_devices() -> str:
    """For the job's status."""
    names = Counter(map(_gpu_name, tf.config.get_visible_devices("GPU")))
    return ", ".join(f"{count} x {name}" for name, count in names.items()) or "CPU"


def describe() -> dict[str, str]:
    """Workers whose descriptions are equal compute the same bits."""
    gpus = tf.config.get_visible_devices("GPU")
    if gpus:
        hardware = {**versions.loaded(), "TF32": str(tf.config.experimental.tensor_float_32_execution_enabled())}
    else:
        hardware = {"processor": _processor()}
    return {
        "VirtualFlow": __version__,
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "GPU": ", ".join(sorted(set(map(_gpu_name, gpus)))),
        **hardware,
        "threads": str(tf.config.threading.get_intra_op_parallelism_threads()),
        "XLA": _xla,
        **{name: os.environ.get(name, "") for name in (_GPU_VARIABLES if gpus else _CPU_VARIABLES) + _XLA_VARIABLES},
    }


def likeness(worker: int) -> str:
    """The processor also decodes a GPU's data. With GPUs of several kinds, a worker's bits follow its mapping."""
    kinds = set(map(_gpu_name, tf.config.get_visible_devices("GPU")))
    return _processor() if len(kinds) < 2 else f"worker {worker}"


def key() -> str:
    return hashlib.sha256(repr(describe()).encode()).hexdigest()[:8]


@functools.cache
def _gpu_name(gpu: tf.config.PhysicalDevice) -> str:
    return str(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU"))


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()}"
    info = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = sorted(
        flag for flag in info.get("flags", info.get("Features", "")).split() if flag.startswith(_VECTOR_FLAGS)
    )
    kind = [info[name] for name in ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part") if name in info]
    return " ".join([platform.machine(), *kind, *flags])
