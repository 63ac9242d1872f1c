"""The state of a callback or a tracked object. A worker that cannot be given all of it refuses to train."""

from collections.abc import Callable
from typing import Any

from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.flat_values import has_state_dict, is_only_local
from virtualflow.core.state.object_state import VARIABLE, ObjectState
from virtualflow.core.state.outside_variables import outside_variables, places_of

REASON = "StateCannotTravel"
STRANDED = "stranded()"
"""The key, among the attributes, of the prerequisites of each value that training has changed and that cannot be saved.
"""
_CURE = (
    "Keep such state as plain values, arrays or data frames, or give its owner state_dict() and load_state_dict(), "
    "or make it in __init__ and change it in place."
)


class CarriedState(ObjectState):
    """The owner's attributes, together with the globals, enclosing variables and class attributes that it uses."""

    name = ""
    """The name by which messages refer to the owner."""
    _stranded: frozenset[str] = frozenset()
    _warned: frozenset[str] = frozenset()

    def save(self) -> dict[str, Tree]:
        prerequisites = self._note_stranded()
        stranded = {name: prerequisites[name] for name in sorted(self._stranded) if prerequisites.get(name)}
        return super().save() | ({STRANDED: stranded} if stranded else {})

    def load(self, saved: dict[str, Tree]) -> None:
        """Loads the state.

        Raises `FatalError`, and changes nothing, if this worker lacks a value that was not saved.
        """
        saved = dict(saved)
        if (theirs := saved.pop(STRANDED, {})) and not has_state_dict(self._owner()):
            ours = self._prerequisites()
            self._refuse([name for name, needed in theirs.items() if needed != ours.get(name)])
        super().load(saved)

    def require_all_placed(self) -> None:
        """Raises `FatalError` if the owner has set itself up, and still has no object to put a loaded value in."""
        unplaced = [name for name, flat in self._pending.items() if not is_only_local(flat)]
        self.give_up_pending()
        self._refuse(unplaced)

    def warn_if_stranded(self, warn: Callable[[str, str], None]) -> None:
        """Calls `warn(reason, message)` if training has changed a further value that cannot be saved."""
        self._note_stranded()
        if names := sorted(self._stranded - self._warned):
            self._warned = self._stranded
            warn(
                REASON,
                f"Training has changed {self._describe(names)}, which cannot be saved. These workers train on "
                f"correctly, but none can join or resume the job. {_CURE}",
            )

    def _note_stranded(self) -> dict[str, object]:
        prerequisites = self._prerequisites()
        self._stranded |= set(self._differing(prerequisites))
        return prerequisites

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise FatalError(
                f"This worker would train on other state than the job's, since it cannot be given what training has "
                f"changed in {self._describe(names)}. {_CURE}",
                REASON,
            )

    def _describe(self, names: list[str]) -> str:
        shown = (f"{n} that {self.name} uses" if n.startswith(VARIABLE) else f"{self.name}.{n}" for n in names)
        return " and ".join(shown)

    def _values(self) -> dict[str, Any]:
        values = super()._values()
        if not has_state_dict(owner := self._owner()):
            outside = outside_variables(owner)
            values |= {VARIABLE + name: value for name, value in outside if id(value) not in self._tracked}
        return values

    def _assign(self, name: str, value: Any) -> bool:
        if not name.startswith(VARIABLE):
            return super()._assign(name, value)
        if place := places_of(self._owner()).get(name.removeprefix(VARIABLE)):
            place.assign(value)
        return place is not None
