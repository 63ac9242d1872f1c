"""Which tensors travel in the sum of one of the script's functions."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch


@dataclass(frozen=True)
class Plan:
    """Every node must contribute the same shapes, which only running the function reveals.

    So the plan starts as a guess. A sum says what its nodes lacked room for, and is then made again with a wider plan.
    Plans are part of the call's state, so that all members have the same one.
    """

    unused: frozenset[str] = frozenset()
    """The trainable parameters to which the function has never given a gradient, such as a GAN's other half."""
    sparse: frozenset[str] = frozenset()
    """The parameters whose gradients travel as `Rows`."""
    large_buffers: frozenset[str] = frozenset()
    """The large buffers that the function changes. Small ones always travel."""

    @classmethod
    def guess(cls, parameters: Mapping[str, torch.Tensor], modules: Mapping[str, torch.nn.Module]) -> Self:
        kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
        tables = {id(each.weight) for each in modules.values() if isinstance(each, kinds) and each.sparse}
        return cls(sparse=frozenset(name for name, each in parameters.items() if id(each) in tables))

    @classmethod
    def from_tree(cls, tree: list[list[str]]) -> Self:
        return cls(*map(frozenset, tree))

    def to_tree(self) -> list[list[str]]:
        return [sorted(getattr(self, field.name)) for field in fields(self)]
