"""Private names of autograd: a tensor's version and hooks, and the nodes of a graph."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction


def marks(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int]]:
    """Returns for each tensor a value that changes when it is written in place, or its `data` is replaced.

    It assumes that `_version` counts writes, other than those through `data`.
    """
    return [(tensor._version, tensor.data_ptr()) for tensor in tensors]


def version_of(tensor: torch.Tensor) -> int:
    """Returns 1 more than the number of writes in place. A tensor made in inference mode does not count them."""
    return 1 if tensor.is_inference() else 1 + tensor._version


def overwrite(tensors: Iterable[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Copies values into tensors with few kernels. No write is counted, so a graph that has saved them stays usable."""
    torch._foreach_copy_([tensor.data for tensor in tensors], values)


def count_hooks(leaf: torch.Tensor) -> int:
    """Returns how many hooks `register_hook` and `register_post_accumulate_grad_hook` have given the tensor."""
    return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


class HooksSuspended:
    """A context in which some tensors' present hooks do not run. Such contexts may overlap in any order.

    It assumes that autograd reads a tensor's two dicts of hooks each time that it runs them.
    """

    def __init__(self, leaves: Iterable[torch.Tensor]) -> None:
        tables = (table for leaf in leaves for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks))
        self._tables = [(table, dict(table)) for table in tables if table]
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        for table, _ in self._tables:
            table.clear()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        for table, hooks in () if self._depth else self._tables:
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
