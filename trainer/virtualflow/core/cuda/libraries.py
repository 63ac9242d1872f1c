"""Finding and loading NVIDIA's shared libraries."""

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

DRIVER = "libcuda.so.1"
MANAGEMENT = "libnvidia-ml.so.1"
NCCL = "libnccl.so.2"
CUBLAS, CUDNN, CUSOLVER = "libcublas.so.12", "libcudnn.so.9", "libcusolver.so.11"
MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")
"""Where GKE's device plugin puts the driver. The loader looks there only if LD_LIBRARY_PATH says so."""

# The driver and NCCL load these by name, which then finds the copy that is in the process already.
_DRIVER_PARTS = (MANAGEMENT, "libnvidia-ptxjitcompiler.so.1", "libnvidia-gpucomp.so.*", "libnvidia-nvvm.so.4")


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Loads a library from LD_LIBRARY_PATH, NVIDIA's wheels or the system, in that order, or raises `OSError`.

    A copy that the process has already comes before all those, so PyTorch's own NCCL never gets a second beside it.
    """
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [lib for top in (wheels and wheels.submodule_search_locations) or () for lib in Path(top).glob("*/lib")]
    return ctypes.CDLL(next((str(folder / name) for folder in folders if os.path.exists(folder / name)), name))


def preload(*names: str) -> None:
    """Loads the driver and these libraries. Call it before a framework's one search for GPUs. It starts no CUDA."""
    with contextlib.suppress(OSError):  # With no driver there is nothing to do, and a back end reports other faults.
        _load_driver()
        for name in names:
            load(name)


def _load_driver() -> None:
    try:
        load(DRIVER)
    except OSError:
        for pattern in (DRIVER, *_DRIVER_PARTS):
            for path in MOUNTED_DRIVER.glob(pattern):
                ctypes.CDLL(str(path))
        load(DRIVER)
