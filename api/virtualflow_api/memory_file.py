"""Files that lie in memory, and have no name in any file system. Only Linux has them."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """Does what `os.memfd_create` does, which Pythons that were built for an old C library lack, as conda's are."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)
