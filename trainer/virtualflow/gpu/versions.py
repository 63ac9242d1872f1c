"""The versions of NVIDIA's software that this process has loaded."""

import ctypes
import functools
from ctypes import byref, c_int

import tensorflow as tf

from virtualflow.gpu import driver, libraries


@functools.cache
def loaded() -> dict[str, str]:
    """Those that choose a GPU's kernels. TensorFlow's build information tells only what it was compiled against."""
    build = tf.sysconfig.get_build_info()
    cuda = str(build.get("cuda_version")).partition(".")[0]
    return {
        "driver": _driver(),
        "cuBLAS": _property(f"libcublas.so.{cuda}", "cublasGetProperty"),
        "cuDNN": _property(f"libcudnn.so.{build.get('cudnn_version')}", "cudnnGetProperty"),
    }


def _property(library: str, function: str) -> str:
    parts = [c_int() for _ in ("major", "minor", "patch")]
    for index, part in enumerate(parts):
        libraries.load(library)[function](index, byref(part))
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
