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
    def __init__(self, original: Path) -> None:
        self._original = original
        self.path = original.with_name(f"{original.name}.reserve")

    def allocate(self, size: int) -> None:
        """Keeps what it holds."""
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(b"\n" * (size - file.seek(0, os.SEEK_END)))

    def write(self, text: str) -> None:
        """In place, which takes no new space unless the file system copies on write."""
        header = {"format": FORMAT, "supersedes": _hash(self._original.read_bytes()), "sha256": _hash(text.encode())}
        with self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{json.dumps(header)}\n{json.dumps(text)}\n".encode())

    def read(self) -> bytes:
        """The file's newest version, from here or from the file itself."""
        held = self._held()  # First, so that a write in between cannot make the result older than both were.
        original = self._original.read_bytes()
        return held[1] if held and held[0] == _hash(original) else original

    def is_in_use(self) -> bool:
        held = self._held()
        return bool(held and self._original.exists() and held[0] == _hash(self._original.read_bytes()))

    def _held(self) -> tuple[str, bytes] | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), self.path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            header, text = json.loads(file.readline()), str(json.loads(file.readline())).encode()
            if header["format"] == FORMAT and header["sha256"] == _hash(text):
                return header["supersedes"], text
        return None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
