"""Describing the versions, hardware and settings that decide a computation's bits."""

import hashlib
import os

import torch

from virtualflow.core import processor
from virtualflow_api import __version__

_CPU_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS")


def describe() -> dict[str, str]:
    """Returns this worker's numerics. Workers for which they are equal compute the same bits."""
    return {
        "VirtualFlow": __version__,
        "PyTorch": str(torch.__version__),
        "processor": processor.describe(),
        "CPU kernels": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        **{name: os.environ.get(name, "") for name in _CPU_VARIABLES},
    }


def key() -> str:
    """Returns a short hash of the numerics."""
    return hashlib.sha256(repr(describe()).encode()).hexdigest()[:8]
