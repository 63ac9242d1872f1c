"""Packing a node's many tensors into the few vectors that a group adds up, with as few copies as can be."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from virtualflow.backends.torch.internals.foreach import flatten, unflatten
from virtualflow.core.buckets import lay_out

_ALIGNMENT = 64


class Slot(NamedTuple):
    """The form of one dense tensor. Its elements travel in the order in which they lie in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def vector_slot(length: int, dtype: torch.dtype, device: torch.device) -> Slot:
    return Slot((length,), (1,), dtype, device)


def slot_like(tensor: torch.Tensor) -> Slot:
    """Returns the form that autograd gives a tensor's gradient."""
    strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
    return Slot(tensor.shape, strides, tensor.dtype, tensor.device)


def carrier(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which values are added up. Half precision would lose bits at each level of the tree."""
    if dtype in (torch.float64, torch.complex128):
        return torch.float64
    return torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64


class Packing:
    """Where each tensor lies among the vectors. The gradients come last, in the order of the forward pass."""

    def __init__(self, slots: Sequence[Slot], first_gradient: int) -> None:
        self._slots = slots
        self._sizes = [math.prod(slot.shape) * (2 if slot.dtype.is_complex else 1) for slot in slots]
        kinds = {index: (carrier(slot.dtype), slot.device) for index, slot in enumerate(slots)}
        gradients = range(first_gradient, len(slots))
        self._kinds, self.members, self.buckets = lay_out(dict(enumerate(self._sizes)), kinds, gradients, kinds[0])
        for members in self.members:
            # Fused kernels are slow on tensors that are not aligned, so those of odd lengths go last.
            members.sort(key=lambda index: self._sizes[index] % 16 != 0)
        forms = [torch.empty_strided(*slot[:2], dtype=slot.dtype, device="meta") for slot in slots]
        is_plain = [_is_plain(form) for form in forms]
        self._forms = [
            [forms[i] for i in members] if all(is_plain[i] for i in members) else None for members in self.members
        ]
        """For each vector whose tensors are all real and in row-major order, their shapes. It takes only one call."""

    def vector(self, place: int, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """Returns one vector. A large tensor's is its own memory, and None stands for zeros."""
        dtype, is_plain = self._kinds[place][0], self._forms[place]
        pieces = [
            tensor if (tensor := tensors[index]) is not None and is_plain else self._flat(place, index, tensor)
            for index in self.members[place]
        ]
        # The first vector is always a copy, since sums overwrite their vectors and its flags are used again.
        vector = flatten(pieces, copy=not place)
        return vector if vector.dtype is dtype else vector.to(dtype)

    def _flat(self, place: int, index: int, tensor: torch.Tensor | None) -> torch.Tensor:
        (dtype, device), slot, size = self._kinds[place], self._slots[index], self._sizes[index]
        if tensor is None:
            return torch.zeros(size, dtype=dtype, device=device)
        if slot.dtype.is_complex or tensor.stride() != slot.strides:
            return _flat_copy(tensor, slot)
        return tensor.as_strided((size,), (1,))

    def unpack(self, vectors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors in their carriers' precision. They are views of the vectors, if they can be."""
        tensors: dict[int, torch.Tensor] = {}
        for members, (_, device), forms, vector in zip(self.members, self._kinds, self._forms, vectors, strict=False):
            # A kernel's order of additions may depend on its operands' addresses.
            if vector.data_ptr() % _ALIGNMENT or vector.device != device:
                vector = vector.to(device, copy=True)
            if forms:
                tensors.update(zip(members, unflatten(vector, forms), strict=True))
                continue
            at = int(vector.storage_offset())
            for index in members:
                shape, strides, dtype, _ = self._slots[index]
                if dtype.is_complex:
                    pairs = vector.as_strided((self._sizes[index] // 2, 2), (2, 1), at).clone()
                    tensors[index] = torch.view_as_complex(pairs).as_strided(shape, strides)
                else:
                    tensors[index] = vector.as_strided(shape, strides, at)
                at += self._sizes[index]
        return [tensors[index] for index in range(len(self._slots))]


@functools.lru_cache(32)
def packing_of(slots: tuple[Slot, ...], first_gradient: int) -> Packing:
    return Packing(slots, first_gradient)


def _is_plain(form: torch.Tensor) -> bool:
    """Fused optimizers want a gradient's strides to be its parameter's, even along axes of one element."""
    return bool(form.numel()) and not form.is_complex() and form.stride() == form.new_empty(form.shape).stride()


def _flat_copy(tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
    """Returns the tensor's real numbers as a vector, in the slot's order."""
    flat = tensor.new_empty_strided(slot.shape, slot.strides).copy_(tensor).as_strided((tensor.numel(),), (1,))
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
