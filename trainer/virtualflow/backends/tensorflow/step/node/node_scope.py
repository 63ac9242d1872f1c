"""What users' code sees while one virtual node's work is traced.

Virtual nodes run side by side and a step may be redone, so nothing may be written. Keras sends each read and write of a
variable through the current stateless scope. This one answers with seeded draws, and collects the writes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_variables import current_scope, standing_for, stored_value
from virtualflow.backends.tensorflow.step.functions.graphs import descendants, origin
from virtualflow.backends.tensorflow.step.node.seeded_scope import SeededScope
from virtualflow.backends.tensorflow.step.sharding.partitioner import Partitioner
from virtualflow.backends.tensorflow.step.sharding.tapes import followed
from virtualflow.core.errors import FatalError

PLACE = tf.TensorSpec([5], tf.int64)
"""A node's place in a step: two words of random key, its rows, the global batch's rows, and its index."""

_ADDS_TO = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), (0, 1)),
    **dict.fromkeys(("Sub", "TensorScatterAdd", "TensorScatterSub", "Identity", "Cast", "EnsureShape"), (0,)),
}
"""The operations that only add to one of their inputs, and the places that this input may have."""


@dataclass
class Update:
    """One use of an optimizer. The gradients are added over the nodes, then divided by the denominators' sum."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    gradients: list[tf.Tensor | None]
    denominator: tf.Tensor | None


class NodeScope(SeededScope):
    """Collects all that one virtual node would write: gradients, metrics' tallies, and changes to other variables.

    `leaves` is the node's data, which is a part of the batch if `divided`. `earlier[i]` holds the weights as they were
    before update i, for each update that this step has made so far.
    """

    def __init__(
        self,
        place: tf.Tensor,
        leaves: Sequence[Any],
        divided: bool,
        known: Iterable[keras.Variable],
        metric_variables: Collection[keras.Variable] = (),
        earlier: Sequence[Mapping[int, tf.Variable]] = (),
    ) -> None:
        super().__init__(place[:2], known)
        self.partitioner = Partitioner(place, self._key, leaves, divided)
        collectives = self.partitioner.collectives
        self.rows, self.batch_rows, self.share = collectives.rows, collectives.batch_rows, collectives.share
        self.updates: list[Update] = []
        self.tallies: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to each variable of a metric."""
        self.changes: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        """What this node adds to any other variable."""
        self.divisors: dict[int, tf.Tensor] = {}
        """The denominator of each tally that is a numerator, by the id of its variable."""
        self.reads_last_update = False
        self._zeros: dict[int, tf.Tensor] = {}
        """What each variable of a metric is taken to hold at the start."""
        self._metric_variables = {id(variable) for variable in metric_variables}
        self._earlier = earlier
        self._last_updated: set[int] = set()

    def __enter__(self) -> Self:
        self._patches.enter_context(followed(self.partitioner))
        return super().__enter__()

    @property
    def at_top_level(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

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
            if id(variable) not in self._zeros:
                with self._graph.as_default():
                    self._zeros[id(variable)] = tf.zeros(variable.shape, stored_value(variable).dtype)
            return self._zeros[id(variable)]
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
        if self._is_metric(variable) and not self._only_adds(
            value := tf.convert_to_tensor(value), self._read(variable)
        ):
            raise FatalError(
                f"The metric's variable {variable.path} does not keep a sum over examples (at {origin(value.op)}), so "
                "virtual nodes cannot combine it. Make update_state only add to its variables, and do the rest in "
                "result(). Or compute it in a callback, from vf.predict."
            )
        value = tf.ensure_shape(tf.stop_gradient(value), variable.shape)
        if self._is_metric(variable):
            self.tallies[id(variable)] = variable, value
        else:
            self.changes[id(variable)] = variable, tf.stop_gradient(value - self._stored(variable))

    def _only_adds(self, value: tf.Tensor, before: tf.Tensor) -> bool:
        """Returns whether the value is `before`, plus or minus things that depend on no metric's state."""
        tainted = descendants(self._zeros.values()) | {zeros.op for zeros in self._zeros.values()}
        while value is not before:
            inputs = self.partitioner.traced_inputs(value.op)
            places = [place for place, tensor in enumerate(inputs) if tensor.op in tainted]
            if len(places) != 1 or places[0] not in _ADDS_TO.get(value.op.type, ()):
                return False
            value = inputs[places[0]]
        return True


def current_node() -> NodeScope | None:
    """Returns the scope of the virtual node that is being traced, if there is one."""
    scope = current_scope()
    return scope if isinstance(scope, NodeScope) else None
