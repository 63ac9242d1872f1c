"""Values that need the whole batch at once, such as a contrastive loss, in a step that runs node by node.

A first pass runs each virtual node forwards, and gathers the value's arguments. Every worker then computes the value
and its gradient once. In the main pass each node is told the value and its own rows of the gradient, and runs backwards
from there. What it is told follows the counts in its `totals`, the first value's last.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.errors import FatalError
from virtualflow.step.effects import metric_variables
from virtualflow.step.function import Function, trace
from virtualflow.step.graphs import depends_on_variables, refuse_hidden_state
from virtualflow.step.node_scope import PLACE, NodeScope
from virtualflow.step.streams import Stream

Pieces = Sequence[Sequence[np.ndarray] | None]
"""For each virtual node its gathered tensors, or None if it has no rows."""


class WholeBatchFunction:
    """A scalar function of the whole batch's tensors, with its gradient and what it adds to metrics."""

    def __init__(
        self, model: keras.Model, function: Callable[..., tf.Tensor], tensors: Sequence[tf.Tensor], training: bool
    ) -> None:
        watched = [i for i, t in enumerate(tensors) if training and t.dtype.is_floating and depends_on_variables(t)]

        def compute(place: tf.Tensor, *wholes: tf.Tensor) -> list[tf.Tensor]:
            with NodeScope(place, None, model.variables, metric_variables(model)) as node, tf.GradientTape() as tape:
                tape.watch([wholes[index] for index in watched])
                value = function(*wholes)
            if value.shape.rank != 0:
                raise FatalError('A loss over the whole batch must be one number. Use reduction="sum" or "mean".')
            for variable, _ in node.changes.values():
                raise FatalError(f"A loss over the whole batch changes {variable.path}. Change it in a layer.")
            weights = model.trainable_weights if training else []
            of_weights, of_rows = tape.gradient(value, [[w.value for w in weights], [wholes[i] for i in watched]])
            self.weights = [weight for weight, found in zip(weights, of_weights, strict=True) if found is not None]
            self.differentiated = [index for index, found in zip(watched, of_rows, strict=True) if found is not None]
            self.tallied = [variable for variable, _ in node.tallies.values()]
            self.dtype = value.dtype
            gradients = [tf.convert_to_tensor(each) for each in (*of_weights, *of_rows) if each is not None]
            return [value, *(tally for _, tally in node.tallies.values()), *gradients]

        self._specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in tensors]
        traced = trace(compute, [PLACE, *self._specs])
        refuse_hidden_state(traced.graph, "The loss")
        self.function = Function(traced, pure=True)
        self.gathered = [index for index in range(len(tensors)) if traced.inputs[1 + index].consumers()]

    def answers(self, pieces: list[Sequence[np.ndarray]], rows: list[int], stream: Stream) -> list[list[np.ndarray]]:
        """Takes the tensors of each node that has rows, and returns what each is told."""
        wholes = [np.zeros([size or 0 for size in spec.shape], spec.dtype.as_numpy_dtype) for spec in self._specs]
        for index, parts in zip(self.gathered, zip(*pieces, strict=True), strict=True):
            wholes[index] = np.concatenate(parts)
        place = np.array([*stream.key(), sum(rows), sum(rows), 0], np.int64)
        results = [np.asarray(result) for result in self.function(place, *wholes)]
        common = len(results) - len(self.differentiated)
        return [
            [*results[:common], *(gradient[stop - count : stop] for gradient in results[common:])]
            for count, stop in zip(rows, accumulate(rows), strict=True)
        ]


def over_batch(
    node: NodeScope, model: keras.Model, function: Callable[..., tf.Tensor], tensors: Sequence[Any], training: bool
) -> tf.Tensor:
    """`function` of all nodes' `tensors`, joined. Its gradient is scaled so that nodes combine it as they do a mean."""
    if node.whole_functions is None:
        return function(*tensors)
    if not all(isinstance(tensor, tf.Tensor) and tensor.shape.rank for tensor in tensors):
        raise FatalError("A loss over the whole batch needs dense targets and outputs, with a row for each example.")
    # In 16 bits the gradient would underflow, since it is taken before the loss is scaled.
    tensors = [tf.cast(t, tf.float32) if t.dtype in (tf.float16, tf.bfloat16) else t for t in tensors]
    if len(node.gathered) == len(node.whole_functions):
        node.whole_functions.append(WholeBatchFunction(model, function, tensors, training))
    whole: WholeBatchFunction = node.whole_functions[len(node.gathered)]
    node.gathered.append([tensors[index] for index in whole.gathered])
    sources = [*map(tf.convert_to_tensor, whole.weights), *(tensors[index] for index in whole.differentiated)]
    if node.counting:  # It is never computed, but a custom step goes on to take its gradients.
        return sum((tf.cast(tf.reduce_sum(source), whole.dtype) for source in sources), tf.zeros([], whole.dtype))

    tallies = [tf.zeros(variable.shape, variable.dtype) for variable in whole.tallied]
    value, *told = node.told([tf.zeros([], whole.dtype), *tallies, *sources])
    for variable, tally in zip(whole.tallied, told, strict=False):
        variable.assign_add(tally * tf.cast(node.first, tally.dtype))
        node.additive.add(id(variable))
    gradients = told[len(tallies) :]
    for index in range(len(whole.weights), len(gradients)):
        gradients[index] /= tf.cast(node.share, gradients[index].dtype)

    @tf.custom_gradient
    def joined(*sources: tf.Tensor) -> Any:
        return tf.identity(value), lambda upstream: [tf.cast(upstream, each.dtype) * each for each in gradients]

    return joined(*sources) if sources else value


def answers(
    functions: Sequence[WholeBatchFunction], pieces: Pieces, rows: Sequence[int], stream: Stream
) -> Callable[[int], list[np.ndarray]]:
    """Computes the functions on what was gathered. Returns what a node is told, as vectors."""
    places = {node: place for place, node in enumerate(node for node, count in enumerate(rows) if count)}
    told = []
    for index, stop in enumerate(accumulate(len(function.gathered) for function in functions)):
        own = [piece[stop - len(functions[index].gathered) : stop] for piece in pieces if piece is not None]
        told.append(functions[index].answers(own, [count for count in rows if count], stream.at("whole", index)))
    return lambda node: [array.ravel() for each in reversed(told) for array in each[places[node]]]


def check_rows(of_one: Sequence[Any], of_two: Sequence[Any]) -> None:
    """Takes what is gathered for one example, and for that example twice."""
    for one, two in zip(of_one, of_two, strict=True):
        if (tuple(one.shape[:1]), tuple(two.shape)) != ((1,), (2, *one.shape[1:])):
            raise FatalError(
                f"A loss over the whole batch is given shape {one.shape} for one example and {two.shape} for two, "
                "which cannot be joined. Let the model return a row for each example, such as its embedding, and "
                "compare the rows in the loss."
            )
