"""What only NVML knows. A container has that library only with the `utility` capability, so all here is optional."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

from virtualflow.core.cuda import libraries

_MAX_LINKS = 18


def driver_release() -> str:
    release = ctypes.create_string_buffer(b"unknown", 80)
    with _opened() as library:
        if library:
            library.nvmlSystemGetDriverVersion(release, len(release))
    return release.value.decode()


def has_nvlink(name: str) -> bool:
    """Returns whether the GPU with this UUID, as nvidia-smi prints it, is known to have an active link."""
    gpu, state = c_void_p(), c_int()
    with _opened() as library:
        if not library or library.nvmlDeviceGetHandleByUUID(name.encode(), byref(gpu)):
            return False
        return any(
            library.nvmlDeviceGetNvLinkState(gpu, link, byref(state)) == 0 and state.value for link in range(_MAX_LINKS)
        )


@contextlib.contextmanager
def _opened() -> Iterator[ctypes.CDLL | None]:
    try:
        library = libraries.load(libraries.MANAGEMENT)
    except OSError:
        library = None
    if not library or library.nvmlInit_v2():
        yield None
        return
    try:
        yield library
    finally:
        library.nvmlShutdown()
