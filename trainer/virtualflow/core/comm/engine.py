"""What the exchange needs from a transport."""

from typing import Protocol

import tensorflow as tf


class Engine(Protocol):
    """All members make the same calls in the same order, with tensors of the same shape."""

    name: str
    device: str
    """Where it takes tensors from, and leaves its results."""

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Sends row r to rank r. Item r of the result comes from rank r."""

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """Returns each member's vector, by rank."""
