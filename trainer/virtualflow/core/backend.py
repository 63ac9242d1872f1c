"""What a framework supplies to the core, besides a `Task` for each call: tensor operations and devices.

The core does the rest with these: it runs virtual nodes side by side, adds their results in a fixed order, and moves
the sums between workers. `testbed/numpy_training/backend.py` is the smallest example.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from virtualflow.core.task import Summands

Tensor = Any
"""A tensor of the framework's own type. The core reads only its `shape`, and changes it only if `Overlap.in_place`."""


class Tensors(Protocol):
    """The operations on tensors that the core needs. Any thread may call them.

    An operand may lie in host memory or on any of the worker's devices. No operation but `to_host` and `is_finite`
    should make the host wait for a device.
    """

    def add(self, left: Tensor, right: Tensor, spare: Tensor | None = None) -> Tensor:
        """Returns the sum, computed on a device even if both lie in host memory, since a GPU rounds in its own way.

        On a CPU, `spare` may be one of the two. The sum can be written over it, if the framework allows that.
        """

    def merge_rows(self, indexes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each distinct index once, with the sum of its rows of `values`. Equal inputs must give equal bits."""

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """Concatenates one or more tensors along the first axis. If tensors can change, the result is always a copy."""

    def split(self, vector: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Cuts a vector into consecutive pieces of these lengths."""

    def cut(self, tensor: Tensor, start: int, count: int) -> Tensor:
        """Returns `tensor[start : start + count]`, without a copy if possible."""

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns the same elements in another shape."""

    def is_finite(self, vector: Tensor) -> bool:
        """Returns false if an element is infinite or not a number."""

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        """Returns the type of the elements, as NumPy names it."""

    def to_host(self, tensor: Tensor) -> np.ndarray:
        """Returns the elements as an array, which shares the tensor's memory if that is the host's."""

    def from_host(self, array: np.ndarray) -> Tensor:
        """Returns a tensor with the array's elements. It may stay in host memory."""

    def view(self, array: np.ndarray) -> Tensor:
        """Returns a tensor on the CPU that shares the array's memory, which is writable and aligned to 64 bytes."""

    def empty_on_host(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Tensor, np.ndarray]:
        """Returns an unfilled tensor in host memory, and its bytes as a flat, writable array that keeps it alive."""


class Cuda(Protocol):
    """What NCCL and audits need to know of a worker whose devices are NVIDIA GPUs. NCCL uses the first of them."""

    @property
    def nvlink_advice(self) -> str:
        """A sentence on how a job of this framework gets several GPUs of one machine into one pod."""

    def make_room(self) -> None:
        """Returns to the driver what memory it can, since NCCL is about to allocate beside the framework's pool."""

    def ordinal(self, device: int) -> int:
        """Returns the number by which CUDA's driver knows this device."""

    def empty(self, length: int, dtype: np.dtype[Any]) -> Tensor:
        """Returns an unfilled vector on the first GPU."""

    def pin(self, tensor: Tensor) -> tuple[int, Tensor]:
        """Returns the address of the elements on the first GPU, and the tensor that holds them, which may be a copy.

        The elements must be complete by then, because NCCL reads them on a stream of its own.
        """


class Devices(Protocol):
    """The devices on which a worker runs virtual nodes, numbered from 0. The weights live on the first."""

    @property
    def count(self) -> int:
        """The number of devices."""

    @property
    def threads(self) -> int:
        """How many virtual nodes run side by side if there is only one device, as on the cores of a CPU."""

    @property
    def description(self) -> str:
        """The devices as the job's status shows them, such as "CPU" or "2 x NVIDIA H100"."""

    @property
    def cuda(self) -> Cuda | None:
        """Access to the devices as GPUs, or None if they are not. It turns to None if a model stays on the CPU."""

    def using(self, device: int) -> AbstractContextManager[object]:
        """Makes this thread compute on a device, with the weights as they now are. Such contexts may be nested."""

    def bring_home(self, summands: Summands) -> Summands:
        """Copies tensors and `Rows` from the device that this thread is using to the first."""

    def synchronize(self) -> None:
        """Returns when the devices have done all that they were given."""


class Programs(Protocol):
    """The programs that a framework has compiled, each under a name by which it would look for it."""

    def export(self, most_bytes: int) -> dict[str, bytes]:
        """Returns as many as fit into that size. Another thread calls this, while the script runs."""

    def adopt(self, programs: Mapping[str, bytes]) -> None:
        """Has the framework load these, where it would otherwise compile the same program."""


@dataclass(frozen=True)
class Backend:
    """A framework as the core sees it. The framework's `init` makes one, and passes it to `runtime.start`."""

    tensors: Tensors
    devices: Devices
    numerics: Callable[[], dict[str, str]]
    """Returns the versions and settings that decide the bits. Workers for which they are equal compute alike."""
    likeness: Callable[[], str] = lambda: ""
    """Returns what must be equal besides the numerics, for two workers to get the same bits from the same files."""
    exact: bool = True
    """Whether sums keep the tree's order. Otherwise they are added in whichever order is quickest."""
    take_pool_headroom: Callable[[], int] | None = None
    """Returns how many more bytes of tensors there have been since its last call than there are now.

    Give it only if all tensors come from a pool in host memory that never shrinks, as those of `empty_on_host` do.
    """
    programs: Programs | None = None
    """What a newcomer takes from a member in `runtime.take_programs`. Give it only if `runtime.shares_programs`."""
    catch_up_bytes: int = 32 << 20
    """A newcomer copies a state of at least this size while the group trains on. For less, the group pauses.

    This does not bear on a loop of the script's own, whose newcomers always copy while the group trains on.
    """
