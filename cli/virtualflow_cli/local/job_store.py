"""The file `job.json`, which holds a local job's spec and status as the API server holds those of a cluster's."""

import errno
import json
from pathlib import Path
from typing import Any

from virtualflow_api.atomic_file import write_private_text
from virtualflow_api.job import Job
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.job_spec import revised
from virtualflow_cli.local.locks import FolderLocks
from virtualflow_cli.local.reserve import Reserve

FORMAT = 1
STATUS_BYTES = 128 << 10
"""The status can grow by this much while the disk is full."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class JobStore:
    """Reads and writes the job in a folder. Anyone may read at any time, and a writer holds the `editing` lock."""

    def __init__(self, folder: Path, locks: FolderLocks) -> None:
        self.path = folder / "job.json"
        self.was_full = False
        """This is true once a write through this object has found the disk full."""
        self._folder = folder
        self._locks = locks
        self._reserve = Reserve(self.path)

    def read_bytes(self) -> bytes:
        """Returns the newest version unparsed, which is a cheap way to see whether it has changed."""
        return self._reserve.read()

    def read(self) -> Job:
        """Raises `UserError` if the folder holds no job that this release can read."""
        try:
            stored = json.loads(self.read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{self._folder} was written by a later release of VirtualFlow. Upgrade to open it.")
            return Job.model_validate(stored["job"])
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{self._folder} holds no job. Give the folder that `virtualflow run --dir` got.") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.path} is not a VirtualFlow job. Move it away, or use another folder.") from None

    def write(self, job: Job) -> None:
        """Raises the job's resource version and stores it. The caller holds the `editing` lock."""
        job.metadata.resource_version = str(int(job.metadata.resource_version or 0) + 1)
        text = json.dumps({"format": FORMAT, "job": job.to_dict()}, indent=2)
        try:
            write_private_text(self.path, text)
        except OSError as error:
            self.was_full |= is_disk_full(error)
            if not (is_disk_full(error) and self.path.exists() and self._reserve.path.exists()):
                raise
            self._reserve.write(text)

    def patch(self, **changes: Any) -> None:
        """Changes fields of the spec, as `kubectl patch` would. It takes the `editing` lock itself."""
        self.read()  # This fails before a lock file is made in a folder that holds no job.
        with self._locks.editing():
            job = self.read()
            job.spec = revised(job.spec, **changes)
            job.metadata.generation += 1
            self.write(job)
        self._locks.wake_runner()

    def reserve_space(self, job: Job) -> None:
        """Takes enough space that `write` can go on if the disk fills up."""
        if not self._reserve.is_in_use():
            self._reserve.allocate(2 * len(json.dumps(job.to_dict(), indent=2)) + STATUS_BYTES)

    def release_space(self) -> None:
        """Removes the reserve. Raises `OSError` and keeps it if it holds a version for which there is still no room."""
        if self._reserve.is_in_use():
            write_private_text(self.path, self.read_bytes().decode())
        self._reserve.path.unlink(missing_ok=True)
