"""PyTorch's tensor operations, as the core's `Tensors`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.devices import TorchDevices

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "float16", "int32", "int64", "uint8")
}
_TORCH_TYPES = {of_numpy: of_torch for of_torch, of_numpy in _NUMPY_TYPES.items()}


class TorchTensors:
    """Implements `Tensors`. What arrives from a peer may lie in host memory, and goes to the model's GPU when used."""

    def __init__(self, devices: TorchDevices | None = None) -> None:
        self._devices = devices or TorchDevices()

    def add(self, left: torch.Tensor, right: torch.Tensor, spare: torch.Tensor | None = None) -> torch.Tensor:
        left, right = self._together([left, right])
        return torch.add(left, right, out=spare)

    def merge_rows(self, indexes: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # The core merges two lists of distinct rows, so a sum has two terms at most, and their order does not matter.
        indexes, values = self._together([indexes, values])
        distinct, places = torch.unique(indexes, return_inverse=True)
        return distinct, values.new_zeros((len(distinct), *values.shape[1:])).index_add_(0, places, values)

    def join(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(self._together(pieces))

    def split(self, vector: torch.Tensor, lengths: Sequence[int]) -> list[torch.Tensor]:
        return list(vector.split_with_sizes(list(lengths)))

    def cut(self, tensor: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return tensor[start : start + count]

    def reshape(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return tensor.reshape(tuple(shape))

    def is_finite(self, vector: torch.Tensor) -> bool:
        return bool(vector.isfinite().all())

    def dtype(self, tensor: torch.Tensor) -> np.dtype[Any]:
        return _NUMPY_TYPES[tensor.dtype]

    def to_host(self, tensor: torch.Tensor) -> np.ndarray:
        array: np.ndarray = tensor.numpy(force=True)
        return array

    def from_host(self, array: np.ndarray) -> torch.Tensor:
        # A sum becomes a `.grad`, which the script changes in place, so it cannot stay in a read-only buffer.
        return torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))

    def view(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def empty_on_host(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[torch.Tensor, np.ndarray]:
        tensor = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device="cpu")
        return tensor, tensor.numpy().reshape(-1).view(np.uint8)

    def _together(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors on one device. All workers must add on the same kind, since their NaNs differ in bits."""
        gpu = next((each.device for each in tensors if each.is_cuda), None) or next(iter(self._devices.gpus), None)
        # A copy from memory that is not pinned has read its source when it returns, but waits for no kernel.
        return [each.to(gpu, non_blocking=True) for each in tensors] if gpu else list(tensors)
