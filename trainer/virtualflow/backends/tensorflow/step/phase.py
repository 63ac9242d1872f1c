"""The functions that tracing makes of a step.

A phase is a pass that every virtual node runs, one exchange of their results, and the update that applies the sums.
Most steps have one phase. A step that goes on after an update, as a GAN's does, has one for each update.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.node.effects import Effects
from virtualflow.backends.tensorflow.step.node.node_scope import Update
from virtualflow.backends.tensorflow.step.packing import Packing
from virtualflow.backends.tensorflow.step.sharding.rounds import Rounds
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.backends.tensorflow.step.update.compiled_update import CompiledUpdate
from virtualflow.backends.tensorflow.step.update.gradients import summed_gradients
from virtualflow.core.task import Buckets

Apply = Function | CompiledUpdate
"""A function that applies a phase's sums. It returns one vector of the scalar logs, and then the other logs."""


@dataclass
class NodePass:
    """A function that every virtual node runs, and how its results are packed for one exchange."""

    function: NodeFunction
    packing: Packing
    buckets: Buckets
    rounds: Rounds | None
    """This runs in place of `function` if the nodes must exchange something before they have their results."""

    @property
    def programs(self) -> list[NodeFunction]:
        return self.rounds.functions if self.rounds else [self.function]

    def alone(self, inputs: list[Any]) -> Sums:
        """Runs a node that has the whole batch, and so needs no exchange."""
        return self.packing.nest(self.rounds.alone(inputs) if self.rounds else self.function(*inputs))

    @cached_property
    def zeros(self) -> Sums:
        return self.packing.zeros()


@dataclass(frozen=True)
class Phase:
    """The nodes' pass and the function that applies their sums. It can also read the loss and gradients from sums."""

    nodes: NodePass
    apply: Apply
    update: Update | None
    """The use of an optimizer that ends this phase, if there is one."""
    effects: Effects | None
    """The step's metrics and logs, which only the last phase has."""

    @property
    def packing(self) -> Packing:
        return self.nodes.packing

    def loss(self, sums: Sums, share: float = 1) -> tf.Tensor:
        return self.effects.loss(partial(self.packing.number, sums), share) if self.effects else tf.constant(0.0)

    def gradients(self, sums: Sums) -> list[tuple[keras.Variable, Any]]:
        """Returns each variable with its gradient, as the optimizer would get it."""
        if not (update := self.update):
            return []
        tensors = self.packing.unpack(sums)[self.packing.first_gradient - (update.denominator is not None) :]
        pairs = zip(update.variables, summed_gradients(update, iter(tensors)), strict=True)
        return [(variable, gradient) for variable, gradient in pairs if gradient is not None]

    def loss_scale(self) -> tf.Tensor:
        assert self.update
        return tf.cast(self.update.optimizer.scale_loss(tf.constant(1.0)), tf.float32)


@dataclass
class TracedStep:
    """All that tracing has found out about a step."""

    divided: bool
    """Whether each virtual node takes only its own rows. Otherwise the first takes the whole batch."""
    phases: list[Phase] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    earlier_weights: list[dict[int, tf.Variable]] = field(default_factory=list)
    """For each phase but the last, copies of the weights from before its update, by the id of the variable."""
    log_names: list[str] = field(default_factory=list)
    scalar_log_names: list[str] = field(default_factory=list)
