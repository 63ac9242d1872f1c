"""NumPy as a back end. This is all that a framework must supply besides its tasks, which are in `tasks.py`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from virtualflow.core.backend import Backend
from virtualflow.core.executor import Executor
from virtualflow.core.task import Summands
from virtualflow.core.worker.worker import ElasticWorker


class NumPyTensors:
    """Implements `Tensors` on arrays."""

    add = staticmethod(np.add)
    join = staticmethod(np.concatenate)
    reshape = staticmethod(np.reshape)
    to_host = from_host = view = staticmethod(np.asarray)

    def merge_rows(self, indexes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distinct, places = np.unique(indexes, return_inverse=True)
        np.add.at(sums := np.zeros((len(distinct), *values.shape[1:]), values.dtype), places, values)
        return distinct, sums

    def split(self, vector: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
        return np.split(vector, np.cumsum(lengths)[:-1])

    def cut(self, tensor: np.ndarray, start: int, count: int) -> np.ndarray:
        return tensor[start : start + count]

    def is_finite(self, vector: np.ndarray) -> bool:
        return bool(np.isfinite(vector).all())

    def dtype(self, tensor: np.ndarray) -> np.dtype:
        return tensor.dtype

    def empty_on_host(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        array = np.empty(shape, dtype)
        return array, array.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Cpu:
    """Implements `Devices`. All share the host's memory, so there is nothing to copy or to wait for."""

    count: int = 1
    threads: int = 1
    description = "CPU"
    cuda = None

    def using(self, device: int) -> AbstractContextManager[object]:
        return nullcontext()

    def bring_home(self, summands: Summands) -> Summands:
        return summands

    def synchronize(self) -> None:
        pass


def numpy_backend(devices: Cpu | None = None, **settings: object) -> Backend:
    """Returns the back end, by default with one thread. `settings` are further fields of `Backend`."""
    return Backend(NumPyTensors(), devices or Cpu(), lambda: {"NumPy": np.__version__}, **settings)


def start(worker: ElasticWorker, catches_up: bool = True) -> None:
    """Starts a worker on NumPy. With `catches_up`, the group trains on while a newcomer copies any state."""
    worker.start(Executor(numpy_backend(catch_up_bytes=0 if catches_up else 1 << 30)))
