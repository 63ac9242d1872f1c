"""Frozen weights, each stored once beside the files that name it."""

import numpy as np

from virtualflow import codec
from virtualflow.checkpoint import format
from virtualflow.checkpoint.folder import Folder
from virtualflow.codec import Frozen, Tree

COPY_THEM = "Copy the folder frozen/ along with the checkpoints."


class Incomplete(format.Corrupt):
    """The checkpoint itself is whole."""


class FrozenFiles:
    """A file's name follows its contents, so that two writers cannot harm each other."""

    def __init__(self, parent: Folder) -> None:
        self._folder = parent / "frozen"

    def put(self, tree: Tree) -> Tree:
        """Writes those that are not there yet, and returns the tree with their names alone."""
        arrays = codec.frozen_in(tree)
        there = set(self._folder.names()) if arrays else set()
        for name, array in arrays.items():
            if _file_name(name) not in there:
                with self._folder.create(_file_name(name)) as file:
                    format.write(file, np.asarray(array))
        return codec.by_name(tree, arrays)

    def get(self, tree: Tree) -> Tree:
        """Raises `Corrupt` if a file that the tree names is missing or damaged."""
        return codec.filled_in(tree, {name: self._read(name) for name in codec.frozen_in(tree)})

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
