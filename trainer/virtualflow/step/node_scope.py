"""What users' code sees while one virtual node's work is traced.

Virtual nodes run side by side and a step may be redone, so nothing may be written. Keras sends each read and write of a
variable through the current stateless scope. This one answers with seeded draws, and collects the writes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from virtualflow.compat.keras_variables import current_scope, standing_for, stored_value
from virtualflow.errors import FatalError
from virtualflow.step.seeded_scope import SeededScope

PLACE = tf.TensorSpec([5], tf.int64)
"""A node's place in a step: two words of random key, its rows, the global batch's rows, and its index."""


@dataclass
class Update:
    """One use of an optimizer. The gradients are added over the nodes, then divided by the denominators' sum."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    gradients: list[tf.Tensor | None]
    denominator: tf.Tensor | None


class NodeScope(SeededScope):
    """Collects all that one virtual node would write: gradients, metrics' tallies, and changes to other variables.

    `totals` holds the answers to `total`, in the order of its calls. `earlier[i]` holds the weights as they were before
    update i, for each update that this step has made so far. For `whole_functions`, see `step.whole_batch`.
    """

    def __init__(
        self,
        place: tf.Tensor,
        totals: tf.Tensor | None,
        known: Iterable[keras.Variable],
        metric_variables: Collection[keras.Variable] = (),
        earlier: Sequence[Mapping[int, tf.Variable]] = (),
        whole_functions: list[Any] | None = None,
    ) -> None:
        super().__init__(place[:2], known)
        self.rows, self.batch_rows = tf.unstack(tf.cast(place[2:4], tf.float64))
        self.share = self.rows / self.batch_rows
        self.first = tf.equal(place[4], 0)
        self.updates: list[Update] = []
        self.counts: list[tf.Tensor] = []
        self.whole_functions = whole_functions
        self.gathered: list[list[tf.Tensor]] = []
        """This node's arguments for each of those."""
        self.tallies: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to each variable of a metric."""
        self.changes: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to any other variable."""
        self.additive: set[int] = set()
        """Tallies that already are this node's part of the whole."""
        self.divisors: dict[int, tf.Tensor] = {}
        """Tallies that are numerators, and their denominators."""
        self.reads_last_update = False
        self._totals = self._untold = totals
        self._metric_variables = {id(variable) for variable in metric_variables}
        self._earlier = earlier
        self._last_updated: set[int] = set()

    @property
    def counting(self) -> bool:
        """True in the pass that only finds the arguments of `total`, or of the functions of the whole batch."""
        return self._totals is None

    @property
    def at_top_level(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def total(self, count: tf.Tensor) -> tf.Tensor:
        """The sum of `count` over all nodes. Asking for one costs the step another exchange."""
        self.counts.append(tf.cast(count, tf.float64))
        return count if self._totals is None else tf.cast(self._totals[len(self.counts) - 1], count.dtype)

    def told(self, likes: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Takes tensors of these shapes and types off the end of `totals`."""
        sizes = [tf.size(like) for like in likes]
        self._untold, *parts = tf.split(self._untold, tf.stack([-1, *sizes]), num=len(likes) + 1)
        return [
            tf.ensure_shape(tf.reshape(tf.cast(part, like.dtype), tf.shape(like)), like.shape)
            for part, like in zip(parts, likes, strict=True)
        ]

    def submit(self, update: Update) -> None:
        self.updates.append(update)
        self._last_updated = {id(variable) for variable in update.variables}
        self.reads_last_update = False

    def _is_metric(self, variable: keras.Variable) -> bool:
        return id(variable) in self._metric_variables or variable.synchronization == "on_read"

    def _stored(self, variable: keras.Variable) -> tf.Variable:
        for weights in self._earlier[len(self.updates) :]:
            if id(variable) in weights:
                return weights[id(variable)]
        return stored_value(variable)

    def _read(self, variable: keras.Variable) -> Any:
        if id(variable) in self.tallies:
            return self.tallies[id(variable)][1]
        if self._is_metric(variable):
            return tf.zeros(variable.shape, stored_value(variable).dtype)
        self.reads_last_update |= id(variable) in self._last_updated
        stored = self._stored(variable)
        if id(variable) not in self.changes:
            return stored
        return standing_for(stored, stored + self.changes[id(variable)][1])

    def _write(self, variable: keras.Variable, value: tf.Tensor) -> None:
        if not self.at_top_level:
            raise FatalError(
                f"{variable.path} is assigned inside a branch, a loop or a nested tf.function. "
                "Compute the new value there, and assign it outside."
            )
        if not (value.dtype.is_floating or value.dtype.is_integer):
            raise FatalError(f"{variable.path} is changed in a step, but holds {value.dtype.name}. Store a number.")
        value = tf.ensure_shape(tf.stop_gradient(value), variable.shape)
        if self._is_metric(variable):
            self.tallies[id(variable)] = variable, value
        else:
            self.changes[id(variable)] = variable, tf.stop_gradient(value - self._stored(variable))


def current_node() -> NodeScope | None:
    scope = current_scope()
    return scope if isinstance(scope, NodeScope) else None
