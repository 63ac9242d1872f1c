"""Keeping whole the files that are stored once, since damage to one would harm every checkpoint that names it."""

import time
from collections.abc import Callable, Mapping

from virtualflow.core.checkpoint import format
from virtualflow.core.codec import Tree
from virtualflow.core.storage.folder import Folder

TRUSTED_SECONDS = 3600
"""A file that was found whole, and has not been written since, is read again after this long."""


class Upkeep:
    """Looks after files in one folder whose contents this worker still has."""

    def __init__(self, folder: Folder, is_whole: Callable[[str], bool]) -> None:
        self._folder, self._is_whole = folder, is_whole
        self._trusted: dict[str, tuple[str | None, float]] = {}

    def ensure(self, files: Mapping[str, Callable[[], Tree]], checks_all: bool) -> None:
        """Writes the files that are missing or damaged. Each file's name comes with a function for its contents."""
        stamps = self._folder.stamps() if files else {}
        for name, contents in files.items():
            stamp, (known, until) = stamps.get(name), self._trusted.get(name, (None, 0))
            if stamp and stamp == known and time.monotonic() < until and not checks_all:
                continue
            if not (stamp and self._is_whole(name)):
                tree = contents()
                with self._folder.create(name) as file:
                    format.write(file, tree)
                stamp = self._folder.stamp(name)
            self._trusted[name] = stamp, time.monotonic() + TRUSTED_SECONDS
