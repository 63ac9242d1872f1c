"""NumPy's arrays on the GPU stand-in, whose memory is the host's. So sums over its NCCL are real, and start quickly."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_uint, c_void_p

import numpy as np

from virtualflow.core.cuda import driver

from .backend import Cpu

_MEMORY_TYPE, _DEVICE = 2, 2


class StandInCuda:
    """Implements `Cuda`."""

    nvlink_advice = "NumPy has no use for it."

    def make_room(self) -> None:
        pass

    def ordinal(self, device: int) -> int:
        return device

    def empty(self, length: int, dtype: np.dtype) -> np.ndarray:
        address, size = c_void_p(), max(length, 1) * dtype.itemsize
        driver.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        memory = (ctypes.c_char * size).from_address(address.value)
        weakref.finalize(memory, driver.call, "cuMemFree_v2", address).atexit = False
        return np.frombuffer(memory, dtype, length)

    def pin(self, tensor: np.ndarray) -> tuple[int, np.ndarray]:
        kind = c_uint()
        driver.call("cuPointerGetAttribute", byref(kind), _MEMORY_TYPE, tensor.ctypes)
        if kind.value != _DEVICE:
            tensor, source = self.empty(tensor.size, tensor.dtype), tensor
            tensor[:] = source
        return tensor.ctypes.data, tensor


class StandInGpu(Cpu):
    """Implements `Devices`."""

    description = "1 x GPU stand-in"
    cuda = StandInCuda()
