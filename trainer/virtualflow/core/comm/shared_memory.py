"""Memory that one process writes and others of the same user read.

It is a `memfd`, which has no name in any file system, and is freed when the last process that uses it has ended. The
others open it through `/proc`, which the kernel allows only to the same user.
"""

import contextlib
import mmap
import os
import resource
import secrets

import numpy as np

from virtualflow_api.memory_file import memfd_create

RING_BYTES = 48 << 20
"""The size does not follow the model's, since the first touch of a page costs ten times as much as a copy into it."""
ALIGNMENT_BYTES = 64


class Ring:
    """Memory that is lent in pieces. A piece is not written again until it has been given back."""

    def __init__(self) -> None:
        name = f"virtualflow-{secrets.token_hex(16)}"
        self._file = open(memfd_create(name), "r+b", buffering=0)  # noqa: SIM115
        os.fchmod(self._file.fileno(), 0o600)
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # `ulimit -f` holds for a memfd too.
        self.size = self._file.truncate(RING_BYTES if limit == resource.RLIM_INFINITY else min(RING_BYTES, limit))
        self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)
        self.address = f"/proc/{os.getpid()}/fd/{self._file.fileno()} {name}".encode()
        """What `attach` takes."""
        self.lent: dict[int, int] = {}
        """The end of each piece that is lent, by its start."""

    def lend(self, data: bytes | memoryview) -> int | None:
        """Copies the data to the first gap that has room, and returns its place. Returns None if there is none."""
        start = 0
        for taken, end in sorted(self.lent.items()):
            if start + len(data) <= taken:
                break
            start = -(-end // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if (end := start + len(data)) > self.size:
            return None
        self._bytes[start:end] = memoryview(data)
        self.lent[start] = end
        return start

    def touch(self) -> None:
        """Has the kernel provide all pages now, by reading a byte of each. Any thread may call this."""
        self._bytes[:: mmap.PAGESIZE].sum()

    def close(self) -> None:
        """Lets go of the memory. It stays as it is for those who have attached it."""
        self._file.close()


def attach(address: bytes) -> memoryview | None:
    """Returns the memory of another process's `Ring`, or None if that has been closed or is out of reach."""
    path, name = address.decode().split()
    try:
        # By now the path may lead to another file, which is not opened before it has been told apart by its name.
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, handle := os.open(path, os.O_PATH))
            if name not in os.readlink(own_path := f"/proc/self/fd/{handle}"):
                return None
            return memoryview(mmap.mmap(stack.enter_context(open(own_path, "r+b")).fileno(), 0))
    except OSError:
        return None
