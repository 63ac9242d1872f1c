"""Setting TensorFlow up so that it computes the same bits on every run."""

import os

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_context import set_determinism
from virtualflow.backends.tensorflow.internals.tf_sums import fix_order_of_sums
from virtualflow.core.errors import FatalError

# With the first two, XLA takes the first deterministic kernel that works, and not the one that it timed fastest.
# Level 0 would skip that search in older releases, and leave cuDNN's algorithm 0, which is not deterministic.
# Untuned, Triton's matrix products would take one tiling for all shapes, so those are left to cuBLAS.
_EXACT_GPU_FLAGS = (
    "--xla_gpu_deterministic_ops=true",
    "--xla_gpu_exclude_nondeterministic_ops=true",
    "--xla_gpu_autotune_level=1",
    "--xla_gpu_enable_triton_gemm=false",
)

CUDNN_WORKSPACE_MEGABYTES = 1024
"""Outside XLA, a convolution takes the first algorithm whose workspace it can get. With TensorFlow's own limit of
several GB, that would follow the free memory, and so the worker."""

xla_choice: bool | None = None
"""What the script passed to `vf.init` as `xla`."""


def configure(exact: bool, xla: bool | None = None) -> None:
    """Fixes how TensorFlow computes. It must run before its first operation."""
    global xla_choice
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
    xla_choice = xla
    if exact and tf.config.get_visible_devices("GPU"):
        given = [flag for flag in os.environ.get("XLA_FLAGS", "").split(" ") if flag and flag not in _EXACT_GPU_FLAGS]
        os.environ["XLA_FLAGS"] = " ".join([*given, *_EXACT_GPU_FLAGS])  # Of two values, the last counts.
        os.environ.setdefault("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", str(CUDNN_WORKSPACE_MEGABYTES))
