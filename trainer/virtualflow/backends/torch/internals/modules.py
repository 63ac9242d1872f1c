"""Private names of `torch.nn.Module`."""

from typing import Any

import torch

COMPILED_PREFIX = "_orig_mod."
"""It is assumed that `torch.compile` wraps a module in another, under this name."""

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Returns the dict in which a module keeps its own buffers. Assigning to it replaces one, and runs no hook."""
    return module._buffers


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the plain attributes. It assumes that `Module.__init__` sets all those that PyTorch keeps for itself."""
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def is_derived_weight(module: torch.nn.Module, name: str) -> bool:
    """Returns whether a hook computes this attribute. It assumes the names that pruning and weight norms give."""
    return f"{name}_orig" in module._parameters or f"{name}_g" in module._parameters


def state_tables_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the attributes in which a module keeps its mode, its tensors and its submodules."""
    return {name: vars(module)[name] for name in ("training", "_parameters", "_buffers", "_modules")}


def hooks_of(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Returns the dicts of the hooks that run before and after a module's forward and backward pass."""
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Returns whether a buffer is in the state dict. It assumes that the module lists those that are not."""
    return buffer not in module._non_persistent_buffers_set
