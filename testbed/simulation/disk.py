"""The job's storage: an object store in memory, at `simulated://`, that can be slow or full."""

import errno
import io
from collections import Counter
from typing import Any, ClassVar

import fsspec
from greenlet import getcurrent

from testbed.simulation.world import World

SPARE_BYTES = 100
"""A full disk still takes a file this small, such as a test of the storage, but no checkpoint."""


class Disk:
    """The files of the object store. Faults change `full` and `slowdown`."""

    def __init__(self, world: World) -> None:
        self.files: dict[str, bytes] = {}
        self.generations: Counter[str] = Counter()
        self.full = 0
        self.slowdown = 1.0
        self.mishaps: Counter[str] = Counter()
        self._world = world
        _FileSystem.disk = self

    def access(self) -> None:
        threads = getcurrent().owner
        threads.point("disk")
        self.mishaps["slow access"] += self.slowdown > 1
        threads.sleep(self._world.chance.uniform(0.001, 0.03) * self.slowdown)

    def store(self, path: str, data: bytes) -> None:
        self.access()
        if self.full and len(data) > SPARE_BYTES:
            self.mishaps["write refused"] += 1
            raise OSError(errno.ENOSPC, "No space left on device")
        self.files[path] = data
        self.generations[path] += 1
        self._world.note(f"stored {path.rpartition('/')[2]}")


class _Upload(io.BytesIO):
    def __init__(self, disk: Disk, path: str) -> None:
        super().__init__()
        self._disk, self._path = disk, path

    def close(self) -> None:
        pass

    def commit(self) -> None:
        self._disk.store(self._path, self.getvalue())

    def discard(self) -> None:
        pass


class _FileSystem(fsspec.AbstractFileSystem):
    protocol = "simulated"
    disk: ClassVar[Disk]

    def ls(self, path: str, detail: bool = False, **options: Any) -> list[str]:
        self.disk.access()
        below = (name.removeprefix(f"{path}/") for name in self.disk.files if name.startswith(f"{path}/"))
        return sorted({f"{path}/{name.partition('/')[0]}" for name in below})

    def find(self, path: str, **options: Any) -> dict[str, dict[str, int]]:
        self.disk.access()
        return {name: self._describe(name) for name in self.disk.files if name.startswith(f"{path}/")}

    def info(self, path: str, **options: Any) -> dict[str, int]:
        self.disk.access()
        if path not in self.disk.files:
            raise FileNotFoundError(path)
        return self._describe(path)

    def _describe(self, path: str) -> dict[str, int]:
        return {"size": len(self.disk.files[path]), "generation": self.disk.generations[path]}

    def open(self, path: str, mode: str = "rb", **options: Any) -> io.BytesIO:
        if mode == "wb":
            return _Upload(self.disk, path)
        self.disk.access()
        if path not in self.disk.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.disk.files[path])

    def mv(self, path: str, to: str, **options: Any) -> None:
        self.disk.files[to] = self.open(path).getvalue()
        self.rm_file(path)

    def rm_file(self, path: str) -> None:
        self.disk.access()
        if self.disk.files.pop(path, None) is None:
            raise FileNotFoundError(path)


fsspec.register_implementation(_FileSystem.protocol, _FileSystem)
