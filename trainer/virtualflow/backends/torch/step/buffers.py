"""Buffers that a forward pass changes, such as the running statistics of batch norm.

Every node starts from the values that they had before the step. Afterwards a buffer has the mean of the nodes' values,
weighted by their rows. Where the nodes agree to rounding it has the first node's value, which keeps counts exact.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import torch

from virtualflow.backends.torch.internals.autograd import overwrite
from virtualflow.backends.torch.internals.foreach import flatten
from virtualflow.backends.torch.internals.modules import buffers_of
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.packing import Slot, carrier, vector_slot

SMALL = 1 << 14
"""A buffer of up to this many elements always travels, since PyTorch does not count batch norm's writes."""
_ROUNDING = 8
"""Values that differ by this many units in the last place count as equal."""


class _Place(NamedTuple):
    name: str
    table: dict[str, torch.Tensor | None]
    key: str
    tensor: torch.Tensor | None


class _Joined:
    """The travelling buffers of one type and device, as one vector."""

    def __init__(self, names: list[str], tensors: list[torch.Tensor]) -> None:
        self.names, self.tensors = names, tensors
        self._lengths = [tensor.numel() for tensor in tensors]
        self.before = self.read()
        self._kept = self._pieces(self.before)

    def read(self) -> torch.Tensor:
        vector = flatten(self.tensors, copy=True)
        return torch.view_as_real(vector).view(-1) if vector.is_complex() else vector

    def write(self, vector: torch.Tensor | None = None) -> None:
        """Writes these values, or those from before the step."""
        overwrite(self.tensors, self._kept if vector is None else self._pieces(vector.to(self.before.dtype)))

    def _pieces(self, vector: torch.Tensor) -> list[torch.Tensor]:
        if self.tensors[0].is_complex():
            vector = torch.view_as_complex(vector.view(-1, 2).clone())
        pairs = zip(vector.split(self._lengths), self.tensors, strict=True)
        return [piece if tensor.dim() == 1 else piece.view(tensor.shape) for piece, tensor in pairs]


class Buffers:
    """The buffers of some modules during one step."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], travelling: Collection[str]) -> None:
        """`travelling` names the large buffers whose values travel. The other large ones are only watched."""
        self._places = [
            _Place(f"{prefix}.{key}".lstrip("."), table, key, tensor)
            for prefix, module in modules.items()
            for table in [buffers_of(module)]
            for key, tensor in table.items()
        ]
        unique = {id(tensor): (name, tensor) for name, _, _, tensor in self._places if tensor is not None}
        kinds: dict[object, dict[str, torch.Tensor]] = {}
        self.watched: dict[str, torch.Tensor] = {}
        for name, tensor in unique.values():
            if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel() or 0 in tensor.stride():
                continue  # Nothing can be written into these in place, and `_settle` sees if they are replaced.
            if tensor.numel() <= SMALL or name in travelling:
                kinds.setdefault((tensor.dtype, tensor.device), {})[name] = tensor
            else:
                self.watched[name] = tensor
        self._known = {id(each) for group in (self.watched, *kinds.values()) for each in group.values()}
        self._shapes = [None if place.tensor is None else place.tensor.shape for place in self._places]
        with torch.no_grad():
            self._joined = [_Joined(list(each), list(each.values())) for each in kinds.values()]
            self._copies = [tensor.clone() for tensor in self.watched.values()]
        self.changed = bytes(len(self.watched))
        """Which of the watched buffers the latest run of a node has changed."""

    @property
    def slots(self) -> list[Slot]:
        """The forms of the tensors that `take` returns."""
        vectors = [each.before for each in self._joined]
        return [vector_slot(len(each), carrier(each.dtype), each.device) for each in vectors for _ in range(2)]

    def take(self, share: float, is_first: bool) -> list[torch.Tensor | None]:
        """Returns a node's contribution, and puts the buffers back as they were before the step."""
        if not self._places:
            return []
        tensors: list[torch.Tensor | None] = []
        with torch.no_grad():
            self._settle()
            for joined in self._joined:
                values = joined.read().to(carrier(joined.before.dtype))
                tensors += [values if is_first else None, values * share if values.is_floating_point() else values]
                joined.write()
        return tensors

    def restore(self) -> None:
        """Puts the buffers back as they were before the step."""
        with torch.no_grad():
            self._settle()
        for joined in self._joined:
            joined.write()

    def deposit(self, totals: Sequence[torch.Tensor], nodes: torch.Tensor) -> None:
        """Gives the buffers their values for the whole batch. `nodes` is the number of nodes that contributed."""
        for joined, first, combined in zip(self._joined, totals[::2], totals[1::2], strict=True):
            if first.is_floating_point():
                tolerance = _ROUNDING * torch.finfo(first.dtype).eps
                first = torch.where((combined - first).abs() > tolerance * first.abs(), combined, first)
            elif not all(name.endswith("num_batches_tracked") for name in joined.names):
                _refuse_unequal(joined, combined != first * nodes.to(first.device, torch.int64))
            joined.write(first)

    def _settle(self) -> None:
        """Moves the values of buffers that were replaced into the old ones, and undoes changes to watched buffers."""
        for (name, table, key, tensor), shape in zip(self._places, self._shapes, strict=True):
            now = table.get(key)
            if now is tensor and (now is None or now.shape == shape):
                continue
            if now is None or tensor is None or id(tensor) not in self._known or now.shape != shape:
                raise refusal(
                    f"The function gives the buffer {name} another shape, so the model would depend on the rows that "
                    "a worker happens to run. Give the buffer its final shape before the loop."
                )
            tensor.copy_(now)
            table[key] = tensor
        # Only the values show a write through `data`, and any node may be the only one to make it.
        pairs = list(zip(self.watched.values(), self._copies, strict=True))
        self.changed = bytes(not _is_same(tensor, copy) for tensor, copy in pairs)
        for tensor, copy in compress(pairs, self.changed):
            overwrite([tensor], [copy])


def _is_same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(tensor, copy) or torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True)


def _refuse_unequal(joined: _Joined, differs: torch.Tensor) -> None:
    if differs.any():
        pieces = differs.split([tensor.numel() for tensor in joined.tensors])
        name = next(name for name, piece in zip(joined.names, pieces, strict=True) if piece.any())
        raise refusal(
            f"Virtual nodes give the integer buffer {name} different values, and these cannot be combined. "
            "Update it in the loop's body, outside the function."
        )
