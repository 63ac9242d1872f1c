"""The versions of NVIDIA's software that this process has loaded."""

import functools
from ctypes import byref, c_int

from virtualflow.core.cuda import driver, libraries, management


@functools.cache
def loaded(cuda_major: int = 12) -> dict[str, str]:
    """Returns the versions that choose a GPU's kernels. A framework knows only what it was compiled against."""
    return {
        "driver": _driver(),
        "cuBLAS": _property(f"libcublas.so.{cuda_major}", "cublasGetProperty"),
        "cuDNN": _property(libraries.CUDNN, "cudnnGetProperty"),
    }


def _property(library: str, function: str) -> str:
    parts = [c_int() for _ in ("major", "minor", "patch")]
    try:
        for index, part in enumerate(parts):
            libraries.load(library)[function](index, byref(part))
    except OSError:  # A framework that is built for another CUDA has loaded another library.
        return "unknown"
    return ".".join(str(part.value) for part in parts)


def _driver() -> str:
    cuda = c_int()
    driver.call("cuDriverGetVersion", byref(cuda))
    return f"{management.driver_release()} (CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10})"
