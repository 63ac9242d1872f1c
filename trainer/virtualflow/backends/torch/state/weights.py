"""The parameters, buffers and gradients of a loop's modules, as parts of the training state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from virtualflow.backends.torch.export import FORMAT
from virtualflow.backends.torch.internals.modules import COMPILED_PREFIX, buffers_of, is_persistent
from virtualflow.backends.torch.state import arrays
from virtualflow.backends.torch.state.inventory import Inventory
from virtualflow.core import codec
from virtualflow.core.checkpoint.frozen import FROZEN_BYTES
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.errors import FatalError


def named_buffers(modules: Mapping[str, Module], persistent: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the buffers as they are now, since a forward pass may replace one. Others than `persistent` are caches."""
    for name, module in modules.items():
        for key, buffer in buffers_of(module).items():
            if buffer is not None and (not persistent or is_persistent(module, key)):
                yield f"{name}.{key}", buffer


class Weights:
    """The parameters and buffers. It also says how they lie in each model's state dict, for `virtualflow export`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._frozen: dict[str, Tree] = {}
        """Each frozen parameter as it was first saved. It is a copy, since nothing stops a write to the parameter."""
        self._thawed: set[str] = set()
        """Those that need no gradient and have changed all the same, as a moving average of the weights does."""

    @property
    def frozen(self) -> dict[str, Frozen]:
        trees = [self._as_frozen(name, each) for name, each in self._inventory.parameters.items()]
        return codec.frozen_in(trees)

    def save(self) -> Tree:
        parameters, buffers = self._inventory.parameters, dict(named_buffers(self._inventory.modules))
        tensors = {name: self._as_frozen(name, each) or arrays.to_tree(each) for name, each in parameters.items()}
        tensors |= {name: arrays.to_tree(each) for name, each in buffers.items()}
        names = {id(each): name for name, each in (parameters | buffers).items()}
        state_dicts = {name: _layout(model, names) for name, model in self._inventory.models.items()}
        return {"torch": FORMAT, "tensors": tensors, "state_dicts": state_dicts}

    def load(self, saved: Tree) -> None:
        if saved.get("torch") != FORMAT:
            raise FatalError("The saved state is of another framework or a newer release. Use resume: Never.")
        inventory, tensors = self._inventory, saved["tensors"]
        for name, parameter in inventory.parameters.items():
            if name in tensors or name in inventory.declared:
                self._load_parameter(name, parameter, tensors.get(name))
        for name, module in inventory.modules.items():
            buffers = buffers_of(module)
            for key, old in buffers.items():
                if (tree := tensors.get(f"{name}.{key}")) is None:
                    buffers[key] = None if name in inventory.declared else old
                elif arrays.fits(tree, old):
                    arrays.load_into(old, tree)
                else:
                    buffers[key] = arrays.from_tree(tree, None if old is None else old.device)

    def _load_parameter(self, name: str, parameter: torch.Tensor, tree: Tree) -> None:
        array = tree and next(iter(tree.values()))
        if tree is None or tuple(getattr(array, "shape", tree.get("shape"))) != tuple(parameter.shape):
            raise FatalError(
                f"The saved state does not fit this script's model: it has no {name} of shape "
                f"{tuple(parameter.shape)}. Undo the change, or use resume: Never."
            )
        if isinstance(array, Frozen) and array.name == arrays.checksum(parameter):
            return
        self._frozen.pop(name, None)
        if arrays.fits(tree, parameter):
            arrays.load_into(parameter, tree)
        else:
            parameter.data = arrays.from_tree(tree, parameter.device)

    def _as_frozen(self, name: str, parameter: torch.Tensor) -> Tree:
        """Returns a large parameter that is not trained under its checksum, for as long as it keeps its value."""
        is_large = parameter.layout == torch.strided and parameter.nbytes >= FROZEN_BYTES
        if parameter.requires_grad or not is_large or name in self._thawed:
            self._frozen.pop(name, None)
            return None
        if not (tree := self._frozen.get(name)):
            tree = self._frozen[name] = arrays.to_tree(parameter)
            kind, array = next(iter(tree.items()))
            tree[kind] = Frozen(codec.checksum(array), array.shape, lambda: array)
        elif next(iter(tree.values())).name != arrays.checksum(parameter):
            self._thawed.add(name)
            return self._as_frozen(name, parameter)
        return tree


class Gradients:
    """Which parameters are trained, and the gradients that they have gathered since the last `zero_grad`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters

    def save(self) -> Tree:
        return {
            name: [each.requires_grad, None if each.grad is None else arrays.to_tree(each.grad)]
            for name, each in self._parameters.items()
        }

    def load(self, saved: Tree) -> None:
        for name in self._parameters.keys() & saved.keys():
            parameter, (requires_grad, gradient) = self._parameters[name], saved[name]
            parameter.requires_grad_(requires_grad)
            parameter.grad = gradient and arrays.from_tree(gradient, parameter.device)


def _layout(model: Module, names: Mapping[int, str]) -> dict[str, Any]:
    """Returns the name of each tensor in a state dict, or its elements if the module has worked it out."""
    return {
        key.replace(COMPILED_PREFIX, ""): names.get(id(value)) or arrays.to_tree(value)
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor)
    }
