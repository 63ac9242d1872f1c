"""Private names of autograd: a tensor's version and hooks, and the nodes of a graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction


def marks(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Returns for each tensor a value that changes when it is written in place, or its `data` is replaced.

    It assumes that `_version` counts writes, other than those through `data`.
    """
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


def has_hooks(leaf: torch.Tensor) -> bool:
    """Returns whether `register_hook` or `register_post_accumulate_grad_hook` has given the tensor a hook."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


@contextmanager
def hooks_suspended(leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keeps these tensors' present hooks from running. It assumes that autograd reads two dicts when it runs them."""
    tables = [table for leaf in leaves for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table]
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


class Graph(NamedTuple):
    """What a backward pass will reach."""

    leaves: list[torch.Tensor]
    is_complete: bool
    """False if a function written in Python may run a backward pass of its own, as a reentrant checkpoint does."""


def graph_of(loss: torch.Tensor) -> Graph:
    """Walks a tensor's graph.

    It assumes that a leaf's node has it as `variable`, and that the nodes of `torch.compile` have the name below.
    """
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen: set[Any] = {None}
    leaves, is_complete = [], True
    for node in nodes:
        if isinstance(node, BackwardCFunction):
            is_complete &= type(node).__name__ == "CompiledFunctionBackward"
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            leaves.append(node.variable)
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return Graph(leaves, is_complete)


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Returns the dict in which a module keeps its own buffers. Assigning to it replaces one, and runs no hook."""
    return module._buffers
