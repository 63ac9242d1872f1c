"""Frozen weights, each stored once beside the files that name it."""

import contextlib
from functools import partial

import numpy as np

from virtualflow.core import codec
from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.upkeep import Upkeep
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.storage.folder import Folder

FROZEN_BYTES = 1 << 16
"""Smaller weights are not worth a name and a file of their own."""
COPY_THEM = "Copy the folder frozen/ along with the checkpoints."


class Incomplete(format.Corrupt):
    """The checkpoint itself is whole, but a file of frozen weights that it names is missing."""


class FrozenFiles:
    """A `frozen/` folder. A file's name follows its contents, so that two writers cannot harm each other."""

    def __init__(self, parent: Folder) -> None:
        self._folder = parent / "frozen"
        self._upkeep = Upkeep(self._folder, self._is_file_whole)

    def put(self, tree: Tree, checks_all: bool = False) -> Tree:
        """Writes the tree's frozen arrays that are missing or damaged, and returns the tree with only their names."""
        arrays = codec.frozen_in(tree)
        self._upkeep.ensure({_file_name(name): partial(np.asarray, each) for name, each in arrays.items()}, checks_all)
        return codec.by_name(tree, arrays)

    def get(self, tree: Tree, spares_damaged: bool = False) -> Tree:
        """Returns the tree with its frozen arrays read in, or raises `Corrupt` if a file is missing or damaged.

        With `spares_damaged`, an array whose file is damaged stays a name, and that is no error.
        """
        arrays = codec.frozen_in(tree)
        for name in arrays:
            try:
                arrays[name] = self._read(name)
            except format.Corrupt as error:
                if isinstance(error, Incomplete) or not spares_damaged:
                    raise
        return codec.filled_in(tree, arrays)

    def is_whole(self, name: str) -> bool:
        return self._is_file_whole(_file_name(name))

    def _is_file_whole(self, file_name: str) -> bool:
        with contextlib.suppress(FileNotFoundError, format.Corrupt), self._folder.open(file_name) as file:
            format.read_outline(file, checks_all=True)
            return True
        return False

    def remove(self, name: str) -> None:
        self._folder.remove(_file_name(name))

    def _read(self, name: str) -> Frozen:
        url = f"{self._folder.url}/{_file_name(name)}"
        try:
            with self._folder.open(_file_name(name)) as file:
                array = format.read(file.read())
        except FileNotFoundError:
            raise Incomplete(f"its frozen weights in {url} are missing") from None
        except format.Corrupt as error:
            raise format.Corrupt(f"its frozen weights in {url} are damaged: {error}") from None
        return Frozen(name, array.shape, lambda: array)


def _file_name(name: str) -> str:
    return f"{name}.vfarray"
