"""Writing a file so that a reader finds either all of it or what was there before."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from io import BufferedWriter
from pathlib import Path

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}$")
_MAX_NAME_BYTES = 200
"""File systems allow 255 bytes in a name, and the temporary name is longer than the final one."""


@contextlib.contextmanager
def atomic_write(path: Path, *, mode: int = 0o666, durable: bool = False) -> Iterator[BufferedWriter]:
    """Yields a temporary file, which takes the place of `path` unless the block raises. The folder must exist.

    `mode` gives the file's permissions, less the umask. A `durable` file is on the disk when the block ends, so it
    also survives a power cut.
    """
    with partial_path(path) as partial:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    if durable:
        _sync_folder(path.parent)


def write_private_text(path: Path, text: str) -> None:
    """Atomically writes a file that only its owner can read, for text that may hold credentials."""
    with atomic_write(path, mode=0o600) as file:
        file.write(text.encode())


@contextlib.contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yields a new, hidden name beside `path`, and afterwards removes any file that still has that name."""
    name = os.fsencode(path.name)[:_MAX_NAME_BYTES].decode(errors="ignore")
    partial = path.with_name(f".{name}.partial-{secrets.token_hex(4)}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def is_partial(name: str) -> bool:
    """Tells whether this names a file that is being written, or whose writer was killed."""
    return bool(_PARTIAL.search(name))


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
