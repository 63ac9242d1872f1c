"""Large values of finished calls, each stored once, so that checkpoints and memory need not hold them again and again.

They cannot be dropped: a newcomer runs the script from the top, and code after a call may have used them.
"""

from collections.abc import Callable, Mapping
from functools import partial

from virtualflow.core import codec
from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.frozen import FrozenFiles
from virtualflow.core.checkpoint.upkeep import Upkeep
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.storage.folder import Folder

LARGE_BYTES = 1 << 16


def file_name(call: int, field: str, value: Tree) -> str:
    """Returns the name of a value's file. It follows the contents, so two writers cannot clash."""
    return f"call-{call:06d}-{field}-{codec.checksum(value)[:16]}.vfcall"


class Archive:
    """The job's `calls/` folder, which has one file for each large result or final state, and older records."""

    def __init__(self, job_folder: Folder) -> None:
        self._folder = job_folder / "calls"
        self._frozen = FrozenFiles(self._folder)
        self._upkeep = Upkeep(self._folder, self._is_whole)

    def put(self, call: int, field: str, value: Tree) -> str:
        """Stores a value and returns the file's name."""
        name, value = file_name(call, field, value), self._frozen.put(value)
        with self._folder.create(name) as file:
            format.write(file, value)
        return name

    def ensure(self, files: Mapping[str, Callable[[], Tree]], checks_all: bool) -> None:
        """Does what `Upkeep.ensure` does, for values that stay in memory."""

        def stored(name: str) -> Tree:
            return self._frozen.put(files[name](), checks_all=True)

        self._upkeep.ensure({name: partial(stored, name) for name in files}, checks_all)

    def _is_whole(self, name: str) -> bool:
        try:
            self.get(name)
        except FatalError:
            return False
        return True

    def get(self, name: str) -> Tree:
        """Returns a stored value, or raises `FatalError` if its file is missing or damaged."""
        try:
            with self._folder.open(name) as file:
                return self._frozen.get(format.read(file.read()))
        except (FileNotFoundError, format.Corrupt) as error:
            raise FatalError(
                f"{self._folder.url}/{name} holds what a finished vf call left, and is missing or damaged: {error}. "
                "Restore it. To move a job's checkpoints, take its `calls` folder along.",
                reason="CheckpointUnusable",
            ) from error
