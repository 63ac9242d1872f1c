"""Keeping the buffers of received messages in the process between transfers.

glibc returns a free part of the heap to the kernel once it is twice the largest block freed so far. A step's
messages add up to more than that, so each would fault all its pages in again, and take half as long again.
"""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# The first is the highest that glibc would reach by itself. The second also keeps a step's activations, which PyTorch
# frees all at once. The pad keeps glibc from unmapping a thread's heaps.
_SETTINGS = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 1 << 30, _M_TOP_PAD: 64 << 20}
_USERS_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")


def keep_freed_buffers() -> None:
    """Raises glibc's thresholds. It does nothing with another C library, or if the user has tuned this one."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(map(os.environ.get, _USERS_SETTINGS)):
        for setting in _SETTINGS.items():
            mallopt(*setting)
