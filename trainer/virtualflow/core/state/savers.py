"""How a back end teaches the core to save its framework's objects, such as tensors, variables and generators."""

from collections.abc import Container, Iterable, Mapping, Set
from typing import Any

from virtualflow.core.codec import Tree


class CannotRestore(Exception):
    """A saved value can only go into an object that exists already, and this worker has no such object."""


class Saver:
    """Saves and restores the objects of some types. Most savers need to override only `save` and `restore`.

    An object that has `state_dict()` and `load_state_dict()` needs no saver, as long as the values in its state dict
    have one. The defaults describe an object that every worker makes for itself, and that is never saved.
    """

    types: tuple[type, ...] = ()
    """The types that it saves, with their subclasses."""
    kind = ""
    """The name that a checkpoint stores beside the contents, and by which the saver is found again. Never change it."""
    restores_in_place = True
    """Whether `restore` changes the object that it is given. `vf.track` accepts only such objects."""
    is_array = False
    """Whether the objects are values that code both replaces and changes in place, as it does arrays.

    `restore` is then given an old one only if the saved one has been there from the start, and so may have other names.
    """

    def save(self, value: Any, trained: Container[int]) -> Tree:
        """Returns the object's state as plain values and arrays, or None if there is nothing to save.

        `trained` has the ids of the variables that other parts of the training state already hold.
        """

    def restore(self, contents: Tree, old: Any) -> Any:
        """Returns an object with the saved contents, or raises `CannotRestore`.

        `old` is the value that is in its place now. It may be None, or of another type.
        """
        raise CannotRestore

    def prerequisite(self, value: Any) -> str | None:
        """Describes the object that a newcomer must have made for itself, if `restore` cannot make one."""
        return None

    def identity(self, value: Any) -> str | None:
        """Describes an object that is never saved, but with whose replacement training would go otherwise."""
        return None

    def hashed(self, value: Any, variables: bool) -> Any:
        """Returns what `content_hash` takes in the object's place, or None to hash it as pickle sees it.

        `variables` says whether the values of variables count.
        """

    def searched(self, value: Any) -> list[Any] | None:
        """Returns the parts of the object that may be random generators, or None to have its attributes searched."""
        return None

    def is_generator(self, value: Any) -> bool:
        """Returns whether the object is the state of a random generator, which moves on as data is read."""
        return False


_savers: list[Saver] = []
_callbacks: dict[type, Set[str]] = {}
_packages: set[str] = set()


def register(savers: Iterable[Saver], callbacks: Mapping[type, Set[str]] = {}, packages: Iterable[str] = ()) -> None:
    """Adds a framework's objects. Call it once, before any state is saved or loaded.

    If several savers fit an object, the first one is used. `callbacks` gives each base class of callbacks, whose
    attributes are their state, with the names of the attributes that every worker sets for itself. `packages` names the
    top-level packages whose other objects belong to one process, as a file does, and are never saved. With a module's
    full name, that holds for the module's classes and their subclasses.
    """
    _savers.extend(savers)
    _callbacks.update(callbacks)
    _packages.update(packages)


def saver_of(value: object) -> Saver | None:
    kind = type(value)  # `isinstance` would ask a proxy for its class, and so load a module that is imported lazily.
    return next((saver for saver in _savers if issubclass(kind, saver.types)), None)


def saver_named(kind: str) -> Saver | None:
    return next((saver for saver in _savers if saver.kind == kind), None)


def is_callback(value: object) -> bool:
    return issubclass(type(value), tuple(_callbacks))


def per_worker_attributes(value: object) -> set[str]:
    return {name for base, names in _callbacks.items() if issubclass(type(value), base) for name in names}


def is_of_framework_package(kind: type) -> bool:
    modules = (base.__module__ for base in kind.__mro__ if "." in base.__module__)
    return kind.__module__.split(".")[0] in _packages or not _packages.isdisjoint(modules)
