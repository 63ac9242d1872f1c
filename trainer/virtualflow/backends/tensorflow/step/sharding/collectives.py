"""The exchanges between virtual nodes in the middle of a step, and their gradients.

In the traced graph each exchange is a plain copy, which is correct for a node that is the whole batch. `rounds` cuts
the graph at those copies. The gradient of a `Replicated.WHOLE` value is whole on every node too, so a backward pass
needs an exchange only where such a value was used on rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_tapes import is_watched, with_gradient


@dataclass(frozen=True)
class Collective:
    """One place in a trace at which the nodes add up or join a tensor."""

    result: tf.Tensor
    """A copy of the node's contribution, which stands in the graph for the combined value."""
    axis: int | None
    """The axis along which the contributions are joined, or None if they are added."""


def scaled(gradient: Any, scale: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Applies `scale` to a dense gradient, or to the values of a sparse one."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scale(gradient.values), gradient.indices, gradient.dense_shape)
    return scale(gradient)


class Collectives:
    """Inserts exchanges into one trace of a virtual node, and keeps a list of them.

    `place` is the node's input that holds its random key, its number of rows, the batch's number of rows and its index.
    """

    def __init__(self, place: tf.Tensor) -> None:
        self.rows, self.batch_rows = tf.unstack(tf.cast(place[2:4], tf.float64))
        self.share = self.rows / self.batch_rows
        self._index = place[4]
        self.is_first = tf.equal(self._index, 0)
        self.first_place = tf.identity(place)
        """A tensor that stands for the first node's `place`, which every worker knows."""
        self.exchanges: dict[tuple[int, int | None], Collective] = {}
        self.have_gradients = False
        """Whether a tape has recorded an exchange.

        A node's gradient may then be no multiple of that of its own loss.
        """

    def all_reduce(self, part: tf.Tensor) -> tf.Tensor:
        """Returns the sum of `part` over the nodes."""

        def total() -> tf.Tensor:
            if part.shape.is_fully_defined():
                return self._exchanged(part, None)
            return tf.reduce_sum(self._exchanged(part[None], 0), 0)

        return self._recorded(part, total, self.broadcast)

    def all_gather(self, piece: tf.Tensor, axis: int) -> tf.Tensor:
        """Returns the nodes' pieces, joined along an axis."""

        def own_rows(gradient: tf.Tensor) -> tf.Tensor:
            length = tf.shape(piece, tf.int64)[axis]
            start = tf.reduce_sum(self._exchanged(length[None], 0)[: self._index])
            return tf.gather(self.broadcast(gradient), tf.range(start, start + length), axis=axis)

        return self._recorded(piece, lambda: self._exchanged(piece, axis), own_rows)

    def of_first_node(self, value: tf.Tensor) -> tf.Tensor:
        """Returns on every node the value that the first node has."""
        if value.dtype.is_bool:
            return tf.cast(self.of_first_node(tf.cast(value, tf.int32)), tf.bool)
        if value.shape.is_fully_defined():
            return self.all_reduce(self.on_first_node(value))
        return self.all_gather(value[None], 0)[0]

    def on_first_node(self, value: tf.Tensor) -> tf.Tensor:
        """Returns the value on the first node and zeros on the others, so that their sum is exactly the value."""
        return tf.where(self.is_first, value, tf.zeros([], value.dtype))

    def by_share(self, value: tf.Tensor) -> tf.Tensor:
        """Scales a value by the node's share of the batch's rows."""
        return value * tf.cast(self.share, value.dtype)

    def broadcast(self, whole: tf.Tensor) -> tf.Tensor:
        """Prepares a whole value for use on each node's rows. Its gradient is the sum of theirs."""
        return self._recorded(whole, lambda: whole, self.all_reduce)

    def as_whole(self, fixed: tf.Tensor) -> tf.Tensor:
        """Prepares a weight for use on whole values. Each node then adds its share of the gradient."""

        def shared_out(gradient: Any) -> Any:
            return scaled(gradient, lambda values: self.by_share(self.broadcast(values)))

        return self._recorded(fixed, lambda: fixed, shared_out, dense=False)

    def as_part(self, whole: tf.Tensor) -> tf.Tensor:
        """Turns a whole value into a node's part of a sum. On every node, a part has the gradient of the sum."""
        return self._recorded(whole, lambda: self.on_first_node(whole), lambda gradient: gradient)

    def _exchanged(self, tensor: tf.Tensor, axis: int | None) -> tf.Tensor:
        if (id(tensor), axis) not in self.exchanges:
            # Unlike `tf.identity`, this copy can forget the piece's length, and no constant is folded through it.
            shape = tensor.shape.rank and [None if index == axis else n for index, n in enumerate(tensor.shape)]
            copy = tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=shape or tensor.shape)
            self.exchanges[id(tensor), axis] = Collective(copy, axis)
        return self.exchanges[id(tensor), axis].result

    def _recorded(
        self, source: tf.Tensor, forwards: Callable[[], tf.Tensor], backwards: Callable[[Any], Any], dense: bool = True
    ) -> tf.Tensor:
        if not is_watched(source):
            return forwards()
        self.have_gradients = True

        def gradient_of(upstream: Any) -> Any:
            return backwards(tf.ensure_shape(tf.convert_to_tensor(upstream), result.shape) if dense else upstream)

        result = with_gradient(source, forwards, gradient_of)
        return result
