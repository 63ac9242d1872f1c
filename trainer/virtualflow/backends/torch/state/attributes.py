"""The plain attributes of modules, optimizers and datasets that the loop has changed, such as a mode or a rate."""

import contextlib
import copy
from collections.abc import Iterator, Set
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module

from virtualflow.backends.torch.internals.modules import forward_hooks_of, own_attributes
from virtualflow.backends.torch.state.inventory import Inventory
from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import is_attachment, restore_attribute
from virtualflow.core.state.carried_state import REASON
from virtualflow.core.state.flat_values import Flattener, Restorer
from virtualflow.core.state.outside_variables import UNSET
from virtualflow.core.state.savers import CannotRestore

_EXTRA = "get_extra_state()"
_CHANGES_IN_PLACE = torch.Tensor, list, dict, set, torch.Generator


class Attributes:
    """A part of the training state. It compares most values by identity, since a model has thousands."""

    def __init__(self, inventory: Inventory, named_by_loop: Set[str]) -> None:
        """`named_by_loop` has the attributes that the loop's code names. A dataset's others are its own business."""
        self._held = {id(each): name for name, each in inventory.held.items()}
        self._owners = {**inventory.modules, **inventory.optimizers, **inventory.datasets}
        self._of_datasets = {name: _set_through(each, named_by_loop) for name, each in inventory.datasets.items()}
        self._first = {(name, key): value for name, key, value in self._all()}
        watched = {place: value for place, value in self._first.items() if self._may_change_in_place(place, value)}
        self._hooks = self._count_hooks()
        self._lasting = set(map(id, watched.values()))
        self._checksums = {place: codec.checksum(self._flatten(value)[0]) for place, value in watched.items()}

    def save(self) -> Tree:
        values, needs = {}, {}
        for name, key, value in self._changed():
            flat, prerequisites = self._flatten(value)
            if not prerequisites:
                values[name, key] = flat
            elif name in self._of_datasets or (callable(value) and key != "step"):  # A scheduler wraps `step`.
                needs[name, key] = prerequisites
        hooks = {name: count for name, count in self._count_hooks().items() if count != self._hooks[name]}
        return {"values": copy.deepcopy(values), "needs": needs, "hooks": hooks}

    def load(self, saved: Tree) -> None:
        for name, key, value in list(self._changed()):
            if (first := self._first.get((name, key), UNSET)) is not UNSET and not self._flatten(value)[1]:
                self._assign(name, key, first)
        present = {(name, key): value for name, key, value in self._all()}
        for (name, key), flat in saved["values"].items():
            with contextlib.suppress(CannotRestore):
                old = present.get((name, key))
                self._assign(name, key, Restorer()(flat, old if self._may_change_in_place((name, key), old) else None))

    def require(self, saved: Tree) -> None:
        """Raises `FatalError` unless this worker has itself made what the loop has set and could not be saved."""
        hooks = self._count_hooks()
        lacking = [f"the hooks of {name}" for name, count in saved["hooks"].items() if hooks.get(name, count) != count]
        for (name, key), need in saved["needs"].items():
            if name in self._owners and self._flatten(vars(self._owners[name]).get(key))[1] != need:
                lacking.append(f"{name}.{key}")
        if lacking:
            raise FatalError(
                f"The loop has changed {lacking[0]}, which cannot be given to a worker that joins or resumes the job. "
                "Set it at the top of every epoch, or keep the choice in a plain value.",
                REASON,
            )

    def _count_hooks(self) -> dict[str, int]:
        return {name: len(forward_hooks_of(each)) for name, each in self._owners.items() if isinstance(each, Module)}

    def _assign(self, name: str, key: str, value: Any) -> None:
        if (owner := self._owners.get(name)) is not None:
            owner.set_extra_state(value) if key == _EXTRA else restore_attribute(owner, key, value)

    def _flatten(self, value: Any) -> tuple[Tree, list[str]]:
        flattener = Flattener(self._held, self._lasting)
        return flattener(value), [*flattener.prerequisites, *filter(None, [getattr(value, "__name__", None)])]

    def _may_change_in_place(self, place: tuple[str, str], value: Any) -> bool:
        return place[0] not in self._of_datasets and isinstance(value, _CHANGES_IN_PLACE)

    def _changed(self) -> Iterator[tuple[str, str, Any]]:
        for name, key, value in self._all():
            if value is self._first.get((name, key), UNSET):
                checksum = self._checksums.get((name, key))
                if checksum is None or checksum == codec.checksum(self._flatten(value)[0]):
                    continue
            yield name, key, value

    def _all(self) -> Iterator[tuple[str, str, Any]]:
        for name, owner in self._owners.items():
            own = ("state", "param_groups", "defaults") if isinstance(owner, torch.optim.Optimizer) else ()
            values = own_attributes(owner) | {"training": owner.training} if isinstance(owner, Module) else vars(owner)
            for key, value in values.items():
                if key not in own and not is_attachment(key) and key in self._of_datasets.get(name, (key,)):
                    yield name, key, value
            if isinstance(owner, Module) and type(owner).get_extra_state is not Module.get_extra_state:
                yield name, _EXTRA, owner.get_extra_state()


def _set_through(dataset: object, names: Set[str]) -> set[str]:
    """Returns these names, and those that the dataset's methods of these names use."""
    methods = (getattr(type(dataset), name, None) for name in names if not name.startswith("__"))
    return {*names}.union(*(each.__code__.co_names for each in methods if isinstance(each, FunctionType)))
