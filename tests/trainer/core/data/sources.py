"""The least that a back end must write to have sources of NumPy arrays."""

import numpy as np

from virtualflow.core.data.checksums import checksums_of_sample
from virtualflow.core.data.reader import Converter
from virtualflow.core.data.table import Table


class Numbers(Table):
    """Example `i` is `i` plus a draw from `numpy.random` below `noise`. It remembers what was read."""

    layout = None

    def __init__(self, count=35, in_memory=False, noise=0.0):
        self.count, self.in_memory, self.noise, self.read = count, in_memory, noise, []

    def __len__(self):
        return self.count

    def take(self, indexes, stream):
        self.read += indexes.tolist()
        with stream.as_globals():
            return [indexes + self.noise * np.random.uniform(size=len(indexes))]

    def checksums(self):
        return checksums_of_sample(self)


class OneArray(Converter):
    def leaves(self, nested):
        return [np.array(nested)]


def rows_of(batch, nodes):
    return [row for node in nodes if node < batch.rows for row in batch.node(node)[0].tolist()]
