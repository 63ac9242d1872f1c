"""What each virtual node adds to the sum of a `vf.backward`, and how a total is read.

A contribution has flags that say which gradients the node made and which watched buffers it changed, then the loss with
any other numbers, then the buffers, and then the gradients that the plan has room for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from virtualflow.backends.torch.internals.autograd import graph_of
from virtualflow.backends.torch.step.buffers import Buffers
from virtualflow.backends.torch.step.gradients import Gradient, Gradients, as_rows, from_rows
from virtualflow.backends.torch.step.packing import packing_of, slot_like, vector_slot
from virtualflow.backends.torch.step.plan import Plan
from virtualflow.core.executor import Listener
from virtualflow.core.task import Summands

DENSE, SPARSE = 1, 2


class Sum(NamedTuple):
    """The total of some nodes' contributions."""

    loss: torch.Tensor
    numbers: torch.Tensor
    """The sums of the nodes' other numbers, as a vector."""
    gradients: list[Gradient]
    kinds: Sequence[int]
    """For each trainable parameter, the bits `DENSE` and `SPARSE` for the kinds of gradient that nodes gave it."""
    buffers: list[torch.Tensor]
    changed: Sequence[bool]
    """For each watched buffer, whether a node has changed it."""
    nodes: torch.Tensor
    """How many nodes have contributed."""
    words: Sequence[list[int]] = ()


class Contributions:
    """The form of the contributions to one sum."""

    def __init__(self, plan: Plan, gradients: Gradients, buffers: Buffers, numbers: int) -> None:
        names, device = gradients.names, gradients.device
        used = [index for index, name in enumerate(names) if name not in plan.unused]
        self.trainable, self.buffers = gradients.trainable, buffers
        self.dense = [index for index in used if names[index] not in plan.sparse]
        self.sparse = [index for index in used if names[index] in plan.sparse]
        slots = [
            vector_slot(2 * len(names) + len(buffers.watched) + 1, torch.float32, device),
            vector_slot(1 + numbers, gradients.dtype, device),
            *buffers.slots,
        ]
        self.first_gradient = len(slots)
        self.packing = packing_of((*slots, *[slot_like(self.trainable[index]) for index in self.dense]), len(slots))
        self.kinds: set[bytes] = set()
        """The kinds of gradient of each contribution that this worker has made."""
        self.changes: set[bytes] = set()
        """This says which watched buffers each of this worker's contributions has changed."""

    def nothing(self) -> Summands:
        """Returns a contribution of zeros."""
        return Contribution(self).pack([None] * self.first_gradient, [None] * len(self.trainable))

    def read(self, sums: Summands, is_own: bool = False) -> Sum:
        """Unpacks summands. If they are this worker's own total, the host need not wait for the device."""
        flags, head, *tensors = self.packing.unpack(sums)
        length, count = len(self.trainable), self.first_gradient - 2
        kinds: Sequence[int]
        if is_own:
            kinds = _union(self.kinds, length)
            changed = list(map(bool, _union(self.changes, len(self.buffers.watched))))
        else:
            counts = flags.tolist()
            pairs = zip(counts[:length], counts[length:], strict=False)
            kinds = [DENSE * bool(dense) | SPARSE * bool(sparse) for dense, sparse in pairs]
            changed = list(map(bool, counts[2 * length : -1]))
        gradients: list[Gradient] = [None] * length
        for index, tensor in zip(self.dense, tensors[count:], strict=True):
            gradients[index] = tensor if kinds[index] else None
        for index, rows in zip(self.sparse, sums[len(self.packing.members) :], strict=True):
            if kinds[index]:
                gradients[index] = from_rows(rows, self.trainable[index], bool(kinds[index] & DENSE))
        return Sum(head[0], head[1:], gradients, kinds, tensors[:count], changed, flags[-1])


class Contribution:
    """One node's contribution while it is made. The sum may overwrite its vectors."""

    def __init__(self, form: Contributions) -> None:
        self._form = form
        self._vectors: dict[int, torch.Tensor] = {}
        self._storages: set[int] = set()

    def buckets(self, loss: torch.Tensor, listener: Listener) -> tuple[list[list[int]], Callable[[int], None]]:
        """Returns the parameters that each gradient bucket waits for in a backward pass, and what sends a bucket."""
        form, packing, graph = self._form, self._form.packing, graph_of(loss)
        slots = [[slot for place in bucket for slot in packing.members[place]] for bucket in packing.buckets]
        indexes = [[form.dense[slot - form.first_gradient] for slot in bucket] for bucket in slots]

        def send(number: int) -> None:
            tensors: list[Gradient] = [None] * (form.first_gradient + len(form.dense))
            for slot, index in zip(slots[number], indexes[number], strict=True):
                tensors[slot] = _if_dense(form.trainable[index].grad)
            listener({place: self._vector(place, tensors) for place in packing.buckets[number]})

        # A backward pass within the backward pass might add to a gradient that has already left.
        reached = set(map(id, graph.leaves)) if graph.is_complete else set()
        return [[index for index in bucket if id(form.trainable[index]) in reached] for bucket in indexes], send

    def finish(self, numbers: torch.Tensor, buffers: list[Gradient], gradients: list[Gradient]) -> Summands:
        kinds = bytes([0 if each is None else SPARSE if each.is_sparse else DENSE for each in gradients])
        self._form.kinds.add(kinds)
        self._form.changes.add(changed := self._form.buffers.changed)
        flags = _flags(kinds, changed, numbers.device)
        return self.pack([flags, numbers, *buffers], gradients, SPARSE in kinds)

    def pack(self, others: list[Gradient], gradients: list[Gradient], has_sparse: bool = False) -> Summands:
        form = self._form
        tensors = others + [gradients[index] for index in form.dense]
        if has_sparse:
            tensors = list(map(_if_dense, tensors))
        dense = [self._vector(place, tensors) for place in range(len(form.packing.members))]
        return dense + [as_rows(gradients[index], form.trainable[index]) for index in form.sparse]

    def _vector(self, place: int, tensors: list[Gradient]) -> torch.Tensor:
        if place not in self._vectors:
            vector = self._form.packing.vector(place, tensors)
            storage = vector.untyped_storage().data_ptr()
            # Autograd can give two parameters views of the same memory.
            self._vectors[place] = vector.clone() if storage in self._storages else vector
            self._storages.add(storage)
        return self._vectors[place]


def _union(flags: set[bytes], length: int) -> bytes:
    return functools.reduce(int.__or__, map(int.from_bytes, flags), 0).to_bytes(length)


def _if_dense(gradient: Gradient) -> Gradient:
    return None if gradient is None or gradient.is_sparse else gradient


@functools.lru_cache(64)
def _flags(kinds: bytes, changed: bytes, device: torch.device) -> torch.Tensor:
    """Returns a 1 for each dense gradient, each sparse gradient and each changed buffer, and one that counts nodes."""
    flags = [*(kind == DENSE for kind in kinds), *(kind == SPARSE for kind in kinds), *changed, 1]
    return torch.tensor(flags, dtype=torch.float32, device=device)
