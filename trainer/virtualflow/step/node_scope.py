"""What users' code sees while one virtual node's work is traced.

Virtual nodes run side by side and a step may be redone, so nothing may be written. Keras sends each read and write of a
variable through the current stateless scope. These scopes answer with seeded draws, and collect the writes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from virtualflow.compat.keras_variables import current_scope, is_seed, standing_for, stored_value
from virtualflow.compat.tf_graphs import only_branches_between
from virtualflow.errors import FatalError

PLACE = tf.TensorSpec([5], tf.int64)
"""A node's place in a step: two words of random key, its rows, the global batch's rows, and its index."""


class SeededScope(keras.StatelessScope):
    """Makes every Keras seed generator draw from `key`. `known` generators are part of the training state."""

    def __init__(self, key: tf.Tensor, known: Iterable[keras.Variable] = ()) -> None:
        super().__init__(collect_losses=True)
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        self._known = {id(variable) for variable in known}
        self._draws: dict[int, int] = {}

    def get_current_value(self, variable: keras.Variable) -> Any:
        stored = stored_value(variable)
        if not is_seed(variable):
            return self._read(variable)
        draws = self._draws.setdefault(id(variable), 0)
        # Generators with equal seeds draw alike, as in Keras: scripts flip an image and its mask that way.
        own = stored[0] if id(variable) in self._known else list(self._draws).index(id(variable))
        state = (self._key + tf.stack([tf.cast(own, tf.int64), draws])) % (2**31 - 1)
        return tf.cast(state, stored.dtype)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if not is_seed(variable):
            return self._write(variable, value)
        if not only_branches_between(tf.compat.v1.get_default_graph(), self._graph):
            raise FatalError(
                f"{variable.path} draws random numbers inside a loop or a nested tf.function, and would get the "
                "same ones each time. Draw them outside it; in a recurrent layer use recurrent_dropout or unroll."
            )
        self._draws[id(variable)] = self._draws.get(id(variable), 0) + 1

    def _read(self, variable: keras.Variable) -> Any:
        return stored_value(variable)

    def _write(self, variable: keras.Variable, value: tf.Tensor) -> None:
        raise FatalError(f"{variable.path} is changed while data is read. Change it in the model or in a callback.")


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
    update i, for each update that this step has made so far.
    """

    def __init__(
        self,
        place: tf.Tensor,
        totals: tf.Tensor | None,
        known: Iterable[keras.Variable],
        metric_variables: Collection[keras.Variable] = (),
        earlier: Sequence[Mapping[int, tf.Variable]] = (),
    ) -> None:
        super().__init__(place[:2], known)
        self.rows, self.batch_rows = tf.unstack(tf.cast(place[2:4], tf.float64))
        self.share = self.rows / self.batch_rows
        self.first = tf.equal(place[4], 0)
        self.updates: list[Update] = []
        self.counts: list[tf.Tensor] = []
        self.tallies: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to each variable of a metric."""
        self.changes: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to any other variable."""
        self.additive: set[int] = set()
        """Tallies that already are this node's part of the whole."""
        self.divisors: dict[int, tf.Tensor] = {}
        """Tallies that are numerators, and their denominators."""
        self.reads_last_update = False
        self._totals = totals
        self._metric_variables = {id(variable) for variable in metric_variables}
        self._earlier = earlier
        self._last_updated: set[int] = set()

    @property
    def counting(self) -> bool:
        """True in the pass that only finds the arguments of `total`."""
        return self._totals is None

    @property
    def at_top_level(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    def total(self, count: tf.Tensor) -> tf.Tensor:
        """The sum of `count` over all nodes. Asking for one costs the step another exchange."""
        self.counts.append(tf.cast(count, tf.float64))
        return count if self._totals is None else tf.cast(self._totals[len(self.counts) - 1], count.dtype)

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
