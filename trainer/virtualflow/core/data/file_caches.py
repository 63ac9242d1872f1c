"""Names a dataset's cache files on a disk that workers share, where only one process may write each cache."""

import contextlib
import fcntl
import functools
import itertools
import os
import re
from pathlib import Path

_WRITTEN = r"(_\d+)?\.(lockfile|index|data-\d+-of-\d+)(\.tempstate\d+)?"


@functools.cache
def own_cache(name: str, worker: int) -> str:
    """Returns the given name if that cache is complete or nobody else is writing it, and otherwise one beside it.

    A name is held by a lock that ends with the process, so what a killed worker left is cleared by the next.
    """
    if "://" in name:
        return f"{name}.worker-{worker}"
    if os.path.exists(f"{name}.index"):
        return name
    for slot in itertools.count():
        path = Path(f"{name}.copy-{slot}" if slot else name)
        try:
            descriptor = os.open(f"{path}.claim", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError:
            return name  # TensorFlow cannot write there either, and will say so.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                continue
            return f"{name}.worker-{worker}"  # This file system has no locks.
        if slot or not os.path.exists(f"{name}.index"):
            _clear(path)
        return str(path)
    raise AssertionError


def _clear(cache: Path) -> None:
    for file in cache.parent.iterdir():
        if re.fullmatch(re.escape(cache.name) + _WRITTEN, file.name):
            with contextlib.suppress(FileNotFoundError):
                file.unlink()
