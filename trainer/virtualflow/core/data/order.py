"""The order in which a pass takes the examples of data that is read by index."""

import math

import numpy as np

from virtualflow.core.data.table import Indexes
from virtualflow.core.streams import Stream


class Order:
    """Gives the indexes of any batch of any pass, which depend on nothing but those two numbers and the stream.

    With `shuffle=True` each pass takes the examples in a new order, and with `"batch"` only the rows within each batch
    are shuffled.
    """

    def __init__(
        self, size: int, batch_size: int, shuffle: bool | str, stream: Stream, drop_last: bool = False
    ) -> None:
        self.batches = size // batch_size if drop_last else math.ceil(size / batch_size)
        self._size = size
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._stream = stream
        self._permutation: tuple[int, Indexes] | None = None

    def indexes(self, pass_index: int, index: int) -> Indexes:
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._size)
        if not self._shuffle:
            return np.arange(start, stop)
        if self._shuffle == "batch":
            return start + self._stream.at("order", pass_index, index).permutation(stop - start)
        if self._permutation is None or self._permutation[0] != pass_index:
            self._permutation = pass_index, self._stream.at("order", pass_index).permutation(self._size)
        return self._permutation[1][start:stop]
