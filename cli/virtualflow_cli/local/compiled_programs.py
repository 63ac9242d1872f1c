"""Gives each local worker a private folder for what it compiles, which begins with what the others have compiled."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from virtualflow_api.messages import COMPILED_PROGRAMS

PARENT = "/dev/shm"
ROOM_BYTES = 1 << 30


def provide(address: str, others: Iterable[str]) -> None:
    """Links a new folder into the worker's address, if there is ample room. `others` are the others' addresses."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        if shutil.disk_usage(PARENT).free < ROOM_BYTES:
            return
        folder = tempfile.mkdtemp(prefix="virtualflow-compiled-", dir=PARENT)
        undo.callback(os.rmdir, folder)
        Path(address, COMPILED_PROGRAMS).symlink_to(folder)
        undo.pop_all()
        # A file gets this name only when it is whole, and is never changed.
        for program in (path for its in filter(None, map(_folder_of, others)) for path in its.glob("*/*.pb")):
            with contextlib.suppress(OSError):  # Several workers have it.
                (kind := Path(folder, program.parent.name)).mkdir(exist_ok=True)
                os.link(program, kind / program.name)


def remove(address: str) -> None:
    if folder := _folder_of(address):
        shutil.rmtree(folder, ignore_errors=True)


def _folder_of(address: str) -> Path | None:
    """A worker's record can outlast its address, as at a reboot, and any user may then make one of the same name."""
    with contextlib.suppress(OSError):
        link = Path(address, COMPILED_PROGRAMS)
        folder = link.readlink()
        if all(each.lstat().st_uid == os.geteuid() for each in (Path(address), link, folder)):
            return folder
    return None
