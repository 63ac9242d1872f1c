"""`vf.digest`."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from virtualflow.backends.torch.state import arrays
from virtualflow.backends.torch.state.inventory import parameters_of
from virtualflow.backends.torch.state.optimizers import named_state
from virtualflow.backends.torch.state.weights import named_buffers
from virtualflow.core.errors import FatalError

_optimizers: weakref.WeakKeyDictionary[Module, list[Optimizer]] = weakref.WeakKeyDictionary()


def note_optimizers(modules: Iterable[Module], optimizers: Iterable[Optimizer]) -> None:
    """Remembers which of a loop's optimizers train each module's own parameters."""
    trained = [(each, set(map(id, parameters_of(each)))) for each in optimizers]
    for module in modules:
        own = set(map(id, module.parameters(recurse=False)))
        if its := [optimizer for optimizer, ids in trained if ids & own]:
            _optimizers[module] = its


def digest(*state: Module | Optimizer) -> str:
    """Returns the SHA-256 of some modules' weights and their optimizers' state, as hex.

    The optimizers that `vf.epochs` has used for a module need not be given. A job's status has the digest of the
    modules and optimizers in its last `state`.
    """
    if not state or not all(isinstance(each, Module | Optimizer) for each in state):
        kinds = ", ".join(type(each).__name__ for each in state) or "nothing"
        raise FatalError(f"vf.digest() got {kinds}. Pass modules and optimizers, as in vf.digest(model).")
    sha = hashlib.sha256()
    for value in _values(state):
        if isinstance(value, torch.Tensor):
            sha.update(f"{value.dtype}{tuple(value.shape)}".encode())
            sha.update(arrays.elements(value.to_dense(), copy=False).reshape(-1).data)
        elif isinstance(value, int | float):
            sha.update(repr(value).encode())
    return sha.hexdigest()


def _values(state: Iterable[Any]) -> Iterator[Any]:
    modules = {str(id(inner)): inner for each in state if isinstance(each, Module) for inner in each.modules()}
    optimizers = [optimizer for each in modules.values() for optimizer in _optimizers.get(each, ())]
    optimizers = list(dict.fromkeys([*optimizers, *(each for each in state if isinstance(each, Optimizer))]))
    parameters = [parameter for each in modules.values() for parameter in each.parameters(recurse=False)]
    parameters += [parameter for each in optimizers for parameter in parameters_of(each)]
    yield from {id(each): each for each in parameters}.values()
    yield from (buffer for _, buffer in named_buffers(modules, persistent=True))
    yield from (value for optimizer in optimizers for _, _, value in named_state(optimizer))
