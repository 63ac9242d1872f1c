"""What the exchange needs from a transport."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from virtualflow.worker.mesh import Endpoint

ABORT_SECONDS = 30
"""A worker whose aborted transfer has not ended after this long exits."""


class Engine(Protocol):
    """All members make the same calls in the same order, with tensors of the same shape."""

    name: str
    device: str
    """Where it takes tensors from, and leaves its results."""
    has_all_reduce: bool

    def abort(self, number: int) -> None:
        """From any thread: fails present and future transfers, unless the group's number is higher than this."""

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        """Sends row r to rank r. Item r of the result comes from rank r."""

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """Returns each member's vector, by rank."""

    def all_reduce(self, vector: tf.Tensor) -> tf.Tensor:
        """The sum of the members' vectors, in any order, but with the same bits on all of them."""


class HostEngine(Engine, Protocol):
    """One that works between any workers, through host memory."""

    port: int

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        """Takes on a new group, ranked by worker id. No member may send until all have returned from this."""
