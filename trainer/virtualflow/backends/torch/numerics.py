"""Describing the versions, hardware and settings that decide a computation's bits."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os

import torch

from virtualflow.backends.torch.devices import TorchDevices
from virtualflow.core import processor, runtime
from virtualflow.core.cuda import versions
from virtualflow_api import __version__

_CPU_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS")
_GPU_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUDNN_CONV_WSCAP_DBG",
)


def describe() -> dict[str, str]:
    """Returns this worker's numerics. Workers for which they are equal compute the same bits."""
    devices = runtime.current().executor.backend.devices
    gpus = devices.gpus if isinstance(devices, TorchDevices) else []
    return {
        "VirtualFlow": __version__,
        "PyTorch": str(torch.__version__),
        **(_of_gpus(gpus) if gpus else _of_cpu()),
        "threads": str(torch.get_num_threads()),
        **{name: os.environ.get(name, "") for name in (_GPU_VARIABLES if gpus else _CPU_VARIABLES)},
    }


def key() -> str:
    """Returns a short hash of the numerics."""
    return hashlib.sha256(repr(describe()).encode()).hexdigest()[:8]


def _of_cpu() -> dict[str, str]:
    return {"processor": processor.describe(), "CPU kernels": torch.backends.cpu.get_cpu_capability()}


def _of_gpus(gpus: list[torch.device]) -> dict[str, str]:
    # Random draws and the order of a sum follow the number of multiprocessors, which a name does not always tell.
    properties = map(torch.cuda.get_device_properties, gpus)
    models = {f"{each.name} ({each.multi_processor_count} multiprocessors)" for each in properties}
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    return {
        "GPU": ", ".join(sorted(models)),
        **versions.loaded(int(torch.version.cuda.partition(".")[0])),
        "Triton": _triton(),
        "float32": f"{matmul.fp32_precision} in products, {convolution.fp32_precision} in convolutions",
    }


@functools.cache
def _triton() -> str:
    """Returns the version of what `torch.compile` makes its GPU kernels with."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("triton")
    return ""
