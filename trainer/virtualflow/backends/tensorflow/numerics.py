"""Describing the versions, hardware and settings that decide a computation's bits."""

import hashlib
import os

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow import determinism
from virtualflow.backends.tensorflow.devices import gpu_models
from virtualflow.core import processor
from virtualflow.core.cuda import versions
from virtualflow_api import __version__

_CPU_VARIABLES: tuple[str, ...] = ("TF_ENABLE_ONEDNN_OPTS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
_GPU_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
    "TF_CUDNN_WORKSPACE_LIMIT_IN_MB",
    "TF_USE_CUBLASLT",
)
_XLA_VARIABLES = ("TF_XLA_FLAGS", "XLA_FLAGS")


def describe() -> dict[str, str]:
    """Returns this worker's numerics. Workers for which they are equal compute the same bits."""
    gpus = gpu_models()
    if gpus:
        hardware = {**versions.loaded(), "TF32": str(tf.config.experimental.tensor_float_32_execution_enabled())}
    else:
        hardware = {"processor": processor.describe()}
    return {
        "VirtualFlow": __version__,
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "GPU": ", ".join(sorted(gpus)),
        **hardware,
        "threads": str(tf.config.threading.get_intra_op_parallelism_threads()),
        "XLA": "" if determinism.xla_choice is None else str(determinism.xla_choice),
        **{name: os.environ.get(name, "") for name in (_GPU_VARIABLES if gpus else _CPU_VARIABLES) + _XLA_VARIABLES},
    }


def likeness(worker: int) -> str:
    """Returns what audits need to be equal besides the numerics.

    The processor counts on a GPU too, since it decodes the data. A worker with GPUs of several models is like no other,
    because its bits follow its mapping.
    """
    return processor.describe() if len(gpu_models()) < 2 else f"worker {worker}"


def key() -> str:
    """Returns a short hash of the numerics."""
    return hashlib.sha256(repr(describe()).encode()).hexdigest()[:8]
