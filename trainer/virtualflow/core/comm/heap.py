"""Keeping the buffers of received messages in the process between transfers.

glibc returns a free part of the heap to the kernel once it is twice the largest block freed so far. A step's
messages add up to more than that, so each would fault all its pages in again, and take half as long again.
"""

import ctypes
import os

from virtualflow.core import processor

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def settings(cores: int) -> dict[str, tuple[int, int]]:
    """Returns the parameter of `mallopt` and its value, by the environment variable that sets the same."""
    return {
        # This is the highest that glibc would reach by itself.
        "MALLOC_MMAP_THRESHOLD_": (_M_MMAP_THRESHOLD, 32 << 20),
        # This also keeps a step's activations, which PyTorch frees all at once.
        "MALLOC_TRIM_THRESHOLD_": (_M_TRIM_THRESHOLD, 1 << 30),
        # This keeps glibc from unmapping a thread's heaps.
        "MALLOC_TOP_PAD_": (_M_TOP_PAD, 64 << 20),
        # An arena keeps the most that it ever held. `tf.data` reads each pass on new threads, which would fill one
        # arena after another, up to eight for each of the machine's cores.
        "MALLOC_ARENA_MAX": (_M_ARENA_MAX, min(cores, 4)),
    }


def keep_freed_buffers() -> None:
    """Tunes glibc's allocator, except where the user has. It does nothing with another C library."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not os.environ.get("GLIBC_TUNABLES"):
        for variable, setting in settings(processor.cores()).items():
            if not os.environ.get(variable):
                mallopt(*setting)
