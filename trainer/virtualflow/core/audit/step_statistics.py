"""Making a `StepRecord` of each training step, at a cost that does not grow with the model.

A back end measures a step on its device, and fetches one row of float32 numbers. The row holds a 0, then the first
`SAMPLE` values of each watched variable, and then for each exchange of the step the loss, the gradient norm and the
first `SAMPLE` values of each vector of summed gradients.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from virtualflow.core.task import MAX_WATCHED, StepRecord

T = TypeVar("T")

SAMPLE = 1024
"""This many values of a variable, or of a vector of gradients, go into its checksum."""
WHOLE_NORM = 1 << 17
"""The norm of a longer vector is estimated from about `NORM_SAMPLE` of its values."""
NORM_SAMPLE = 1 << 14


def choose_watched(weights: Sequence[T], learning_rates: Sequence[T]) -> list[T]:
    """Returns the variables to watch: weights from all over the model, and up to two learning rates."""
    rates = learning_rates[:2]
    count = min(len(weights), MAX_WATCHED - len(rates))
    return [*(weights[index] for index in np.linspace(0, len(weights) - 1, count).astype(int)), *rates]


def norm_stride(length: int) -> int:
    """Returns the distance between the values from which a vector's norm is estimated.

    It has no factor in common with the length, so that it meets every column of a matrix.
    """
    least = length // NORM_SAMPLE if length > WHOLE_NORM else 1
    return next(stride for stride in range(least, length + 2) if math.gcd(stride, length) == 1)


class RowReader:
    """Turns the rows that a back end has fetched into step records."""

    def __init__(self, watched_sizes: Sequence[int], exchange_lengths: Sequence[int]) -> None:
        """Takes the number of values in each watched variable, and the length of each exchange's part of a row."""
        self._starts = np.cumsum([1, *(min(SAMPLE, size) for size in watched_sizes)])
        self._heads = np.cumsum([self._starts[-1], *exchange_lengths])[:-1]

    def records(self, first_step: int, rows: np.ndarray, data: Sequence[int]) -> list[StepRecord]:
        """Returns a record for each row. `data` holds the checksum of each step's batch."""
        checksums = np.add.reduceat(rows.view(np.uint32), self._starts, axis=1, dtype=np.uint32)
        variables = checksums[:, :-1] * np.uint32(0x9E3779B1) >> 16
        losses, norms = rows[:, self._heads[-1]], np.hypot.reduce(rows[:, self._heads + 1], axis=1)
        columns = losses.tolist(), norms.tolist(), data, checksums[:, -1].tolist(), variables.tolist()
        return [StepRecord(step, *fields) for step, fields in enumerate(zip(*columns, strict=True), first_step)]
