"""The objects that a script has made part of the training state with `vf.track`."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.carried_state import CarriedState
from virtualflow.core.state.flat_values import restores_in_place


class _Holder:
    """Makes a tracked value an attribute, so that a list or an array can be watched like any object's state."""

    def __init__(self, value: object) -> None:
        self.value = value


class TrackedPart:
    """The tracked objects as a part of one call's state. Workers match them by their order."""

    def __init__(self, holders: Sequence[_Holder], trained: Container[int]) -> None:
        self.ids = {id(holder.value) for holder in holders}
        self.states = [
            (f"vf.track({type(holder.value).__name__})", CarriedState.of(holder, trained)) for holder in holders
        ]

    def save(self) -> Tree:
        return [state.save() for _, state in self.states]

    def load(self, saved: Tree) -> None:
        for (_, state), theirs in zip(self.states, saved, strict=False):
            state.load(theirs)


class TrackedObjects:
    """All the objects that one script has tracked, in the order in which it did."""

    def __init__(self) -> None:
        self._holders: list[_Holder] = []

    def __iter__(self) -> Iterator[Any]:
        return (holder.value for holder in self._holders)

    def add(self, value: object) -> None:
        """Begins to watch an object, or raises `FatalError` if it cannot be restored in place."""
        if not restores_in_place(value):
            raise FatalError(
                f"vf.track() cannot restore a {type(value).__name__} in place. Put it in a list or a dict if it is a "
                "plain value, and otherwise in an object with state_dict() and load_state_dict()."
            )
        if not any(value is known for known in self):
            self._holders.append(holder := _Holder(value))
            CarriedState.of(holder, ())

    def part(self, trained: Container[int]) -> TrackedPart:
        """Returns their part of a call's state. `trained` has the ids of the variables that its other parts hold."""
        return TrackedPart(self._holders, trained)
