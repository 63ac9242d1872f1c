"""Settings for TensorFlow's pools of memory. Each must be made before its first operation."""

import os
from collections.abc import Callable

import tensorflow as tf

from virtualflow.backends.tensorflow.devices import ordinal_of
from virtualflow.core.cuda.driver import Gpu

RESERVE_VARIABLE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"
RESERVE_MEGABYTES = 3072
"""TensorFlow leaves up to 1.8 GB for kernels and libraries. NCCL allocates beside them, whenever a group forms: among 8
GPUs, about 0.8 GB for the channels that the core allows it, and some more for its rings."""


def leave_room_for_nccl() -> None:
    """Keeps part of each GPU's memory out of the pool. Memory growth would not do, since the pool may fill up first."""
    gpus = tf.config.get_visible_devices("GPU")
    if gpus and not Gpu(ordinal_of(gpus[0])).is_mig:
        os.environ.setdefault(RESERVE_VARIABLE, str(RESERVE_MEGABYTES))


def pool_host_memory() -> Callable[[], int] | None:
    """Has a worker without GPUs keep freed tensors. malloc returns large ones, whose pages must then be faulted in.

    Returns the back end's `take_pool_headroom`.
    """
    if tf.config.get_visible_devices("GPU"):
        return None
    # The pool grows on demand, by default only up to 64 GB.
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 30))
    return _take_headroom if os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true") == "true" else None


def _take_headroom() -> int:
    used = tf.config.experimental.get_memory_info("CPU:0")
    tf.config.experimental.reset_memory_stats("CPU:0")
    return int(used["peak"] - used["current"])
