"""Writing a large file past the page cache.

Copying a checkpoint into fresh pages takes several times the processor time of all else that is done to it, and those
pages count against a container's memory.
"""

import contextlib
import errno
import fcntl
import io
import mmap
import os
from typing import Any

BLOCK_BYTES = 4 << 20

_DIRECT = getattr(os, "O_DIRECT", 0)


class DirectFile(io.BufferedIOBase):
    """Writes whole blocks straight to the disk where the file system allows it, and the rest in the usual way."""

    def __init__(self, file: io.FileIO) -> None:
        """Takes an empty file, which its owner still has to close."""
        self._file = file
        self._block = memoryview(mmap.mmap(-1, BLOCK_BYTES))  # A direct write needs memory that starts at a page.
        self._filled = 0
        self._direct = False
        with contextlib.suppress(OSError):
            self._set_direct(True)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        size = rest.nbytes
        while rest.nbytes:
            rest = rest.cast("B")
            count = min(len(rest), BLOCK_BYTES - self._filled)
            self._block[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == BLOCK_BYTES:
                self._drain()
        return size

    def flush(self) -> None:
        if self._filled and not self._file.closed:
            self._set_direct(False)
            self._drain()

    def _drain(self) -> None:
        rest, self._filled = self._block[: self._filled], 0
        while rest:
            try:
                rest = rest[self._file.write(rest) :]
            except OSError as error:
                # Some file systems refuse only now, and all do after a short write.
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._set_direct(False)

    def _set_direct(self, direct: bool) -> None:
        if direct != self._direct:
            fcntl.fcntl(self._file, fcntl.F_SETFL, _DIRECT if direct else 0)
            self._direct = direct
