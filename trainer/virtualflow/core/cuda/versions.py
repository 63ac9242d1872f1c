"""The versions of NVIDIA's software that this process has loaded."""

import ctypes
import functools
from ctypes import byref, c_int

from virtualflow.core.cuda import driver, libraries


@functools.cache
def loaded() -> dict[str, str]:
    """Returns the versions that choose a GPU's kernels. A framework knows only what it was compiled against."""
    return {
        "driver": _driver(),
        "cuBLAS": _property(libraries.CUBLAS, "cublasGetProperty"),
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
    cuda, release = c_int(), ctypes.create_string_buffer(b"unknown", 80)
    driver.call("cuDriverGetVersion", byref(cuda))
    try:
        management = libraries.load(libraries.MANAGEMENT)
    except OSError:  # A container has it only with the `utility` capability.
        pass
    else:
        if management.nvmlInit_v2() == 0:
            management.nvmlSystemGetDriverVersion(release, len(release))
            management.nvmlShutdown()
    return f"{release.value.decode()} (CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10})"
