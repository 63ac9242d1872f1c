"""Data in which any example can be read by its index. `indexed.Indexed` makes a source of it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from virtualflow.core.data.leaves import Leaves
from virtualflow.core.streams import Stream

Indexes = NDArray[np.int64]


class Table(ABC):
    """Examples that can be read in any order."""

    layout: Any
    """The back end's description of what `take` returns."""
    in_memory = False
    """Whether reading is so quick that it is not worth a thread."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indexes: Indexes, stream: Stream) -> Leaves:
        """Reads some examples as a batch. Any augmentation must draw from `stream`."""

    @abstractmethod
    def checksums(self) -> list[str]:
        """Returns a checksum of each leaf's values before any transform, or none if they differ at each reading."""

    def untransformed(self) -> "Table":
        """Returns the examples as they are before any transform, whose rounding may differ between processors."""
        return self


def evenly_spaced(size: int, count: int) -> Indexes:
    """Returns indexes from all over the data, because it may be sorted by class or by length."""
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)
