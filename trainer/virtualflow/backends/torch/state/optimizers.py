"""A loop's optimizers as a part of the training state, and the settings that a resumed script has changed."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from virtualflow.backends.torch.state.inventory import Inventory, parameters_of
from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.state.flat_values import Flattener, Restorer


def named_state(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, str, Any]]:
    """Yields each parameter with the name and value of each thing that the optimizer keeps for it, in a fixed order."""
    for parameter in parameters_of(optimizer):
        for key, value in sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0])):
            for path, leaf in codec.leaves(value, (key,)):
                yield parameter, ".".join(map(str, path)), leaf


class Optimizers:
    """Their state dicts, and the parameters in each group, since the loop may add a group as it unfreezes layers."""

    def __init__(self, inventory: Inventory) -> None:
        self._optimizers, self._parameters = inventory.optimizers, inventory.parameters

    def save(self) -> Tree:
        states = {name: Flattener(trained=())(each.state_dict()) for name, each in self._optimizers.items()}
        return {"groups": self.save_groups(), "states": copy.deepcopy(states)}

    def load(self, saved: Tree) -> None:
        self.load_groups(saved["groups"])
        for name in self._optimizers.keys() & saved["states"].keys():
            self._load(self._optimizers[name], saved["states"][name])

    def save_groups(self) -> Tree:
        """Returns each group's parameters by name, and its rates."""
        names = {id(each): name for name, each in self._parameters.items()}
        return {
            name: [
                {"params": [names.get(id(each)) for each in group["params"]]}
                | {key: value for key, value in group.items() if type(value) is float}
                for group in optimizer.param_groups
            ]
            for name, optimizer in self._optimizers.items()
        }

    def load_groups(self, saved: Tree) -> None:
        for name in self._optimizers.keys() & saved.keys():
            optimizer, groups = self._optimizers[name], saved[name]
            own = optimizer.param_groups
            own[:] = [*own[: len(groups)], *(dict(optimizer.defaults) for _ in groups[len(own) :])]
            for group, theirs in zip(own, groups, strict=True):
                group.update(theirs, params=[self._parameters[each] for each in theirs["params"]])

    def _load(self, optimizer: Optimizer, state: Tree) -> None:
        own, own_state = optimizer.param_groups, optimizer.state
        own_state.clear()
        state_dict = Restorer()(state, optimizer.state_dict())
        optimizer.load_state_dict(state_dict)
        # `load_state_dict` casts the state to each parameter's type, which would round a float32 copy of bfloat16.
        parameters = parameters_of(optimizer)
        for index, entries in state_dict.get("state", {}).items():
            kept = optimizer.state.get(parameters[index], {}) if isinstance(index, int) else {}
            for key, value in kept.items():
                if isinstance(theirs := entries.get(key), torch.Tensor) and theirs.dtype != value.dtype:
                    kept[key] = theirs.to(value.device)
        # It also makes new containers, though the script or a wrapping optimizer may hold the old ones.
        for group, loaded in zip(own, optimizer.param_groups, strict=True):
            group.update(loaded)
        own_state.update(optimizer.state)
        optimizer.param_groups, optimizer.state = own, own_state


class Settings:
    """The numbers with which the optimizers and schedulers began the loop.

    Loading those of another version of the script puts what this one has changed into effect. What training has changed
    is kept: a learning rate that has decayed to a tenth becomes a tenth of the new one.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._optimizers, self._schedulers = inventory.optimizers, inventory.schedulers
        self.first = {name: _numbers(each.param_groups) for name, each in self._optimizers.items()}
        self.first |= {name: _numbers(each.state_dict()) for name, each in self._schedulers.items()}

    def save(self) -> Tree:
        return self.first

    def changed_since(self, saved: Tree) -> list[str]:
        return [name for name, ours in self.first.items() if _changes(ours, saved.get(name, {}))]

    def load(self, saved: Tree) -> None:
        for name in self.changed_since(saved):
            if scheduler := self._schedulers.get(name):
                scheduler.load_state_dict(_merged(scheduler.state_dict(), self.first[name], saved[name]))
            else:
                groups = self._optimizers[name].param_groups
                for group, merged in zip(groups, _merged(groups, self.first[name], saved[name]), strict=True):
                    group.update(merged)


def _numbers(tree: Any) -> dict[codec.Path, Any]:
    return {path: leaf for path, leaf in codec.leaves(tree) if type(leaf) in (bool, int, float, str)}


def _changes(ours: Mapping[codec.Path, Any], theirs: Mapping[codec.Path, Any]) -> list[codec.Path]:
    return [path for path, value in ours.items() if repr(theirs.get(path, value)) != repr(value)]


def _merged(tree: Any, ours: Mapping[codec.Path, Any], theirs: Mapping[codec.Path, Any]) -> Any:
    now, changes = _numbers(tree), {}
    for path in now.keys() & _changes(ours, theirs):
        if now[path] == theirs[path]:
            changes[path] = ours[path]
        elif isinstance(now[path], float) and theirs[path]:
            changes[path] = now[path] * ours[path] / theirs[path]
    for path in _changes(ours, theirs):
        # A warm-up begins at 0 whatever the rate, so only the scheduler's note of it differs.
        rate = (*path[:-1], "lr")
        if path[-1] == "initial_lr" and theirs[path] and rate in now:
            changes[rate] = now[rate] * ours[path] / theirs[path]
    return codec.replaced(tree, changes)
