"""The plain attributes of modules, optimizers, datasets and samplers that the loop has changed, such as a mode."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from virtualflow.backends.torch.contents import checksums_of
from virtualflow.backends.torch.internals.autograd import count_hooks
from virtualflow.backends.torch.internals.modules import hooks_of, own_attributes, state_tables_of
from virtualflow.backends.torch.state.attribute_choice import AttributeChoice
from virtualflow.backends.torch.state.inventory import Inventory
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import is_attachment, restore_attribute
from virtualflow.core.state.carried_state import REASON
from virtualflow.core.state.flat_values import Flattener, Restorer, attributes_of, is_plain
from virtualflow.core.state.outside_variables import UNSET, Reach
from virtualflow.core.state.savers import CannotRestore

_EXTRA = "get_extra_state()"


class _Thorough(Flattener):
    """Also saves a library's objects that lie within others, such as the transforms in a `Compose`."""

    def _object(self, value: Any, above: tuple[int, ...]) -> Tree:
        if not isinstance(value, Module) or id(value) in self.trained:
            return super()._object(value, above)
        # Its state dict would lack its settings.
        return self._in_place(value, own_attributes(value) | state_tables_of(value), above)

    def _of_a_library(self, value: Any, above: tuple[int, ...]) -> Tree:
        if not is_plain(type(value)):
            return super()._of_a_library(value, above)
        return self._in_place(value, attributes_of(value), above)

    def _in_place(self, value: Any, attributes: dict[str, Any], above: tuple[int, ...]) -> Tree:
        self.prerequisites.append(type(value).__name__)
        return "object", {name: self(each, above) for name, each in attributes.items()}


class Attributes:
    """A part of the training state. It compares most values by identity, since a model has thousands."""

    def __init__(self, inventory: Inventory, reach: Reach) -> None:
        self._held = {id(each): name for name, each in inventory.held.items()}
        self._owners = {**inventory.modules, **inventory.optimizers, **inventory.datasets}
        self._datasets, self._parameters = inventory.datasets.keys(), inventory.parameters
        named = frozenset(reach.attribute_names_outside(*set(map(type, self._owners.values()))))
        self._choices = {name: AttributeChoice(each, reach, named) for name, each in self._owners.items()}
        self._first = {(name, key): value for name, key, value in self._all()}
        watched = {place: it for place, it in self._first.items() if self._choices[place[0]].is_watched(place[1], it)}
        self._hooks = self._count_hooks()
        self._lasting = set(map(id, watched.values()))
        self._checksums = dict(zip(watched, checksums_of(watched.values(), self._held), strict=True))

    def save(self) -> Tree:
        values, needs, replaced = {}, {}, []
        for name, key, value in self._changed():
            flat, prerequisites = self._flatten(value)
            if is_replaced := value is not self._first.get((name, key), UNSET):
                replaced.append((name, key))
            if not (prerequisites and is_replaced):
                values[name, key] = flat
            if prerequisites and self._is_needed(name, key, value):
                needs[name, key] = prerequisites
        hooks = {name: count for name, count in self._count_hooks().items() if count != self._hooks[name]}
        return {"values": copy.deepcopy(values), "needs": needs, "hooks": hooks, "replaced": replaced}

    def load(self, saved: Tree) -> None:
        for name, key, value in list(self._changed()):
            if (first := self._first.get((name, key), UNSET)) is not UNSET and not self._flatten(value)[1]:
                self._assign(name, key, first)
        replaced = set(saved.get("replaced", ()))
        for (name, key), flat in saved["values"].items():
            # The script may hold the first value too, so that is changed only if the group's has been.
            is_in_place = (name, key) in self._checksums and (name, key) not in replaced
            with contextlib.suppress(CannotRestore):
                self._assign(name, key, Restorer()(flat, self._first[name, key] if is_in_place else None))

    def require(self, saved: Tree) -> None:
        """Raises `FatalError` unless this worker has itself made what the loop has set and could not be saved."""
        hooks = self._count_hooks()
        lacking = [f"the hooks of {name}" for name, count in saved["hooks"].items() if hooks.get(name, count) != count]
        for (name, key), need in saved["needs"].items():
            if name in self._owners:
                ours = vars(self._owners[name]).get(key)
                is_stale = (name, key) in saved.get("replaced", ()) and ours is self._first.get((name, key))
                if is_stale or self._flatten(ours)[1] != need:
                    lacking.append(f"{name}.{key}")
        if lacking:
            raise FatalError(
                f"The loop has changed {lacking[0]}, which cannot be given to a worker that joins or resumes the job. "
                "Set it at the top of every epoch, or keep the choice in a plain value.",
                REASON,
            )

    def _count_hooks(self) -> dict[str, int]:
        counts = {
            name: sum(map(len, hooks_of(each))) for name, each in self._owners.items() if isinstance(each, Module)
        }
        return counts | {name: count_hooks(each) for name, each in self._parameters.items()}

    def _assign(self, name: str, key: str, value: Any) -> None:
        if (owner := self._owners.get(name)) is not None:
            owner.set_extra_state(value) if key == _EXTRA else restore_attribute(owner, key, value)

    def _flatten(self, value: Any) -> tuple[Tree, list[str]]:
        flattener = _Thorough(self._held, self._lasting)
        return flattener(value), [*flattener.prerequisites, *filter(None, [getattr(value, "__name__", None)])]

    def _is_needed(self, name: str, key: str, value: Any) -> bool:
        """Returns whether a newcomer must have a value that cannot be saved. A forward pass may just have cached it."""
        if name in self._datasets or (callable(value) and key != "step"):  # A scheduler wraps `step`.
            return True
        return self._first.get((name, key)) is not None and self._choices[name].is_set_by_loop(key)

    def _changed(self) -> Iterator[tuple[str, str, Any]]:
        now = checksums_of([self._first[place] for place in self._checksums], self._held)
        changed = {place for (place, old), new in zip(self._checksums.items(), now, strict=True) if old != new}
        for name, key, value in self._all():
            if value is not self._first.get((name, key), UNSET) or (name, key) in changed:
                yield name, key, value

    def _all(self) -> Iterator[tuple[str, str, Any]]:
        for name, owner in self._owners.items():
            own = ("state", "param_groups", "defaults") if isinstance(owner, torch.optim.Optimizer) else ()
            values = own_attributes(owner) | {"training": owner.training} if isinstance(owner, Module) else vars(owner)
            for key, value in values.items():
                if key not in own and not is_attachment(key) and self._choices[name].counts(key):
                    yield name, key, value
            if isinstance(owner, Module) and type(owner).get_extra_state is not Module.get_extra_state:
                yield name, _EXTRA, owner.get_extra_state()
