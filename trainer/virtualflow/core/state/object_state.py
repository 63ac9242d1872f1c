"""The state of one of the script's objects, which is its `state_dict()` or else the attributes that have changed."""

import copy
import math
import weakref
from collections.abc import Container
from typing import Any, Self

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.internals.attributes import attach, attached, restore_attribute
from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.flat_values import (
    Flattener,
    Restorer,
    attributes_of,
    has_state_dict,
    is_local,
    is_only_local,
)
from virtualflow.core.state.outside_variables import outside_variables
from virtualflow.core.state.savers import CannotRestore

STATE_DICT = "state_dict()"
"""The key under which a state dict is saved, where an attribute's name would be."""
VARIABLE = "the variable "
"""The prefix of the key of a value that is kept outside the object, such as a global."""
_KEPT_BYTES = 1 << 20


class ObjectState:
    """Watches one object, and saves and loads what has changed in it since it was first seen.

    Unchanged attributes are not saved. They may be large, like validation data, or this worker's own, like a path.
    """

    def __init__(self, owner: Any, trained: Container[int], most_bytes: float) -> None:
        self.trained = trained
        self._most_bytes = most_bytes
        self._owner = weakref.ref(owner)
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._pending: dict[str, Tree] = {}
        """The values that were loaded before there was an object to put them in.

        A callback's first hooks may make it.
        """
        self._baseline: dict[str, object] | None = None
        self._tracked: Container[int] = ()
        for _, flattener in self._flatten().values():
            self._arrays.update({id(array): array for array in flattener.arrays})
        first = {name: flat for name, (flat, _) in self._flatten().items() if name != STATE_DICT}
        self._checksums = {name: codec.checksum(flat) for name, flat in first.items()}
        self._first = copy.deepcopy({name: flat for name, flat in first.items() if codec.size(flat) <= _KEPT_BYTES})

    @classmethod
    def of(cls, owner: Any, trained: Container[int], most_bytes: float = math.inf) -> Self:
        """Returns the owner's state, and begins to watch the owner if this is the first call for it.

        `trained` has the ids of the variables that other parts of this call's state hold.
        """
        if attached(owner, "state") is None:
            attach(owner, "state", cls(owner, trained, most_bytes))
        state: Self = attached(owner, "state")
        state.trained = trained
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the owner is watched afresh.

    def save(self) -> dict[str, Tree]:
        return copy.deepcopy(self._changed()) | self._pending

    def load(self, saved: dict[str, Tree]) -> None:
        owner, restore = self._owner(), Restorer()
        olds, self._pending = self._values(), {}
        undone = {name: self._first[name] for name in self._changed() if name in self._first}
        for name, flat in (undone | saved).items():
            try:
                if name == STATE_DICT:
                    owner.load_state_dict(restore(flat))  # type: ignore[union-attr]
                elif not self._assign(name, restore(flat, olds.get(name))):
                    raise CannotRestore
            except CannotRestore:
                self._pending |= {name: flat} if name in saved else {}

    def give_up_pending(self) -> list[str]:
        """Drops the loaded values that found no object to go into, and returns their names."""
        names, self._pending = list(self._pending), {}
        return names

    def set_baseline(self, tracked: Container[int]) -> None:
        """Notes the objects that the owner has made in setting itself up, as it does on every worker.

        `tracked` has the ids of the objects that are saved elsewhere.
        """
        self._tracked = tracked
        self._baseline = self._prerequisites()

    def stranded(self) -> list[str]:
        """Returns the names of the values that have changed since the baseline and cannot be saved."""
        return self._differing(self._prerequisites())

    def _differing(self, prerequisites: dict[str, object]) -> list[str]:
        if (baseline := self._baseline) is None:
            return []
        return [name for name, needed in prerequisites.items() if needed and needed != baseline.get(name)]

    def _values(self) -> dict[str, Any]:
        owner: Any = self._owner()
        return {STATE_DICT: owner.state_dict()} if has_state_dict(owner) else attributes_of(owner)

    def _values_to_flatten(self) -> dict[str, Any]:
        return self._values()

    def _assign(self, name: str, value: Any) -> bool:
        """Stores a restored value, or returns False if there is no place of that name."""
        restore_attribute(self._owner(), name, value)
        return True

    def _flatten(self) -> dict[str, tuple[Tree, Flattener]]:
        owner, values = self._owner(), self._values_to_flatten()
        flatteners = {name: Flattener(self.trained, self._arrays, self._most_bytes) for name in values}
        return {name: (flatteners[name](value, (id(owner),)), flatteners[name]) for name, value in values.items()}

    def _changed(self) -> dict[str, Tree]:
        flats = {name: flat for name, (flat, _) in self._flatten().items() if not is_local(flat)}
        return {name: flat for name, flat in flats.items() if codec.checksum(flat) != self._checksums.get(name)}

    def _prerequisites(self) -> dict[str, object]:
        # A value that holds only files and the like concerns no other worker.
        return {
            name: flattener.prerequisites
            for name, (flat, flattener) in self._flatten().items()
            if not is_only_local(flat) or flattener.met_opaque
        }


class DatasetState(ObjectState):
    """The state of a dataset object.

    A variable outside the dataset is watched but not saved, because going back to an earlier pass must not rewind it.
    """

    def _prerequisites(self) -> dict[str, object]:
        found = super()._prerequisites()
        if not has_state_dict(owner := self._owner()):
            held = set(map(id, attributes_of(owner).values()))
            for name, value in outside_variables(owner):
                is_shared = id(value) in self._tracked or (id(value) in held and not isinstance(value, int | float))
                if not is_shared:
                    found[VARIABLE + name] = content_hash(value, _KEPT_BYTES, variables=False)
        return found
