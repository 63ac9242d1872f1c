"""The few calls of CUDA's driver API that NCCL and the choice of an engine need."""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cached_property

import numpy as np

from virtualflow.core.cuda import libraries

_NOT_READY = 600
_NON_BLOCKING = 1


class DriverError(OSError):
    """A call of CUDA's driver failed."""


def call(name: str, *arguments: object, allowed: int = 0) -> int:
    """Calls a function of the driver, and raises an error for any result but success and the `allowed` one."""
    library = libraries.load(libraries.DRIVER)
    result: int = getattr(library, name)(*arguments)
    if result not in (0, allowed):
        text = c_char_p()
        library.cuGetErrorString(result, byref(text))
        raise DriverError(f"{name} failed with CUDA error {result}: {(text.value or b'').decode()}")
    return result


def gpu_count() -> int:
    """Returns how many GPUs this process can see, which with no driver is none."""
    count = c_int()
    with suppress(OSError):
        call("cuInit", 0)
        call("cuDeviceGetCount", byref(count))
    return count.value


class Gpu:
    """A visible GPU, with one stream of our own beside the framework's. Use the stream only within `current`."""

    def __init__(self, ordinal: int) -> None:
        self._device = c_int()
        call("cuInit", 0)
        call("cuDeviceGet", byref(self._device), ordinal)

    @property
    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid", raw, self._device)
        return raw.raw.hex()

    @property
    def label(self) -> str:
        """The UUID in the form that nvidia-smi prints."""
        return f"GPU-{uuid.UUID(self.uuid)}"

    @property
    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode()

    @property
    def is_mig(self) -> bool:
        """Whether this is a MIG slice of a GPU. NCCL does not work between such slices."""
        return "MIG" in self.name

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes it this thread's device, which is how NCCL is told of it."""
        before = c_void_p()
        call("cuCtxGetCurrent", byref(before))
        call("cuCtxSetCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxSetCurrent", before)

    @cached_property
    def stream(self) -> c_void_p:
        stream = c_void_p()
        call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        return stream

    def is_idle(self) -> bool:
        return call("cuStreamQuery", self.stream, allowed=_NOT_READY) == 0

    def upload(self, array: np.ndarray, address: int) -> None:
        """Copies an array to the GPU, ahead of whatever is queued on the stream afterwards."""
        call("cuMemcpyHtoDAsync_v2", c_void_p(address), array.ctypes, c_size_t(array.nbytes), self.stream)

    def download(self, address: int, array: np.ndarray) -> None:
        """Fills an array from the GPU. Call it only while the stream is idle."""
        call("cuMemcpyDtoH_v2", array.ctypes, c_void_p(address), c_size_t(array.nbytes))

    @cached_property
    def _context(self) -> c_void_p:
        """The GPU's primary context, which the framework uses too."""
        context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        return context
