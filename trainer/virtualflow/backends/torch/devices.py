"""The devices on which a worker computes, as the core's `Devices`. The script chooses them, by placing its model."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from virtualflow.core.cuda.driver import Gpu
from virtualflow.core.errors import FatalError
from virtualflow.core.task import Summands


def visible_gpus() -> int:
    """Returns how many of NVIDIA's GPUs PyTorch can use. A build for AMD's calls its own `cuda` too."""
    return int(torch.cuda.device_count()) if torch.version.cuda and torch.cuda.is_available() else 0


class TorchCuda:
    """Implements `Cuda`. NCCL starts before the script has placed its model, so it always uses the first GPU."""

    nvlink_advice = "To use it, run the job in one pod that has all those GPUs, with `virtualflow run --engine nccl`."

    def __init__(self) -> None:
        self.home = torch.device("cuda", 0)
        """The GPU that holds the first parameter."""
        self._first = self.home

    def make_room(self) -> None:
        torch.cuda.empty_cache()

    def ordinal(self, device: int) -> int:
        return int(self.home.index)

    def empty(self, length: int, dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.empty(length, dtype=getattr(torch, dtype.name), device=self._first)

    def pin(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor]:
        here = tensor.to(self._first).contiguous()
        # An unfilled tensor needs this too: the allocator hands out memory that queued kernels have yet to read.
        torch.cuda.current_stream(self._first).synchronize()
        return here.data_ptr(), here


class TorchDevices:
    """Implements `Devices`. Virtual nodes run in turn on the script's thread, since threads share one generator.

    The script's function uses the model where that lies, so all the devices that hold a part of it count as one.
    """

    count = 1
    threads = 1

    def __init__(self) -> None:
        self._visible = visible_gpus()
        self._cuda = TorchCuda() if self._visible else None
        self._placed: list[torch.device] | None = None

    @property
    def gpus(self) -> list[torch.device]:
        """The GPUs that hold parameters. Until a loop has shown them, it is the first if the script has used CUDA."""
        if self._placed is not None:
            return self._placed
        return [self._cuda.home] if self._cuda and torch.cuda.is_initialized() else []

    @property
    def cuda(self) -> TorchCuda | None:
        return None if self._placed == [] else self._cuda

    @property
    def description(self) -> str:
        # Unlike PyTorch, the driver can name a GPU without starting CUDA's runtime.
        gpus = self.gpus or ([self.cuda.home] if self.cuda else [])
        models = Counter(Gpu(gpu.index).name for gpu in gpus)
        return ", ".join(f"{count} x {model}" for model, count in models.items()) or "CPU"

    def place(self, devices: Iterable[torch.device]) -> str | None:
        """Takes the devices of the parameters that are about to be trained. Returns a warning if GPUs stand idle."""
        used = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
        if other := next((device for device in used if device.type != "cuda" or not self._cuda), None):
            raise FatalError(f"The model is on {other}, but only CPUs and NVIDIA's GPUs are supported. Move it to one.")
        self._placed = used
        if not self._cuda:
            return None
        if not used:
            return (
                "This worker has a GPU, but the script keeps its model on the CPU. Move the model and each batch with "
                '.to("cuda"), or choose the CPU by setting CUDA_VISIBLE_DEVICES to the empty string.'
            )
        self._cuda.home = used[0]
        if len(used) < self._visible:
            return (
                f"This worker has {self._visible} GPUs and its model is on {len(used)}, so the rest stand idle. "
                "With PyTorch, give each worker one GPU, and the job more workers."
            )
        return None

    def using(self, device: int) -> AbstractContextManager[object]:
        return nullcontext()  # Every operation runs where its operands are.

    def bring_home(self, summands: Summands) -> Summands:
        return summands

    def synchronize(self) -> None:
        # Waiting for the whole GPU would also wait for NCCL's stream, and so for the slowest peer.
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()
