"""Space that is taken while there is some, to hold a file's next versions when its disk is full.

This is reserve format 1: a header and the text, each a line of JSON, and then padding. The header names the version
of the file that the text supersedes, so the reserve lapses as soon as anyone replaces that file.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from pathlib import Path

FORMAT = 1


class Reserve:
    """A file beside `original`, into which its newer versions go when there is no room to replace it."""

    def __init__(self, original: Path) -> None:
        self._original = original
        self.path = original.with_name(f"{original.name}.reserve")

    def allocate(self, size: int) -> None:
        """Grows the reserve to `size` bytes, and keeps what it holds."""
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"\n" * (size - file.seek(0, os.SEEK_END)))

    def write(self, text: str) -> None:
        """Overwrites the reserve in place, which takes no new space unless the file system copies on write."""
        header = {"format": FORMAT, "supersedes": _hash(self._original.read_bytes()), "sha256": _hash(text.encode())}
        with self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{json.dumps(header)}\n{json.dumps(text)}\n".encode())

    def read(self) -> bytes:
        """Returns the file's newest version, from the reserve or from the file itself."""
        # The reserve is read first, so that a write in between cannot make the result older than both were.
        held = self._held()
        original = self._original.read_bytes()
        return held[1] if held and held[0] == _hash(original) else original

    def is_in_use(self) -> bool:
        """Returns whether the reserve holds a newer version than the file does."""
        held = self._held()
        return bool(held and self._original.exists() and held[0] == _hash(self._original.read_bytes()))

    def _held(self) -> tuple[str, bytes] | None:
        """Returns the hash of the version that was superseded and the newer text, or None if there is no whole one."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), self.path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            header, text = json.loads(file.readline()), str(json.loads(file.readline())).encode()
            if header["format"] == FORMAT and header["sha256"] == _hash(text):
                return header["supersedes"], text
        return None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
