"""What a step does besides its gradients: metrics, moving statistics and logs, combined over the virtual nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_metrics import all_metrics, results_observed
from virtualflow.backends.tensorflow.internals.keras_models import all_layers
from virtualflow.backends.tensorflow.step.node.node_scope import NodeScope
from virtualflow.backends.tensorflow.step.sharding.kinds import Replicated
from virtualflow.backends.tensorflow.step.sharding.tapes import followed
from virtualflow.core.errors import FatalError


def unique(variables: Iterable[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())


def metric_variables(model: keras.Model) -> list[keras.Variable]:
    return unique(variable for metric in all_metrics(model) for variable in metric.variables)


def _items(result: Any) -> Iterable[tuple[str | None, Any]]:
    return result.items() if isinstance(result, dict) else [(None, result)]


class Effects:
    """A step's changes to metrics and to other variables, and its logs.

    `watch` surrounds a node's trace and `collect` ends it. Then `apply` and `logs` are traced on the sums.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._results: dict[int, tuple[Any, keras.Metric, str | None]] = {}
        self._targets: list[tuple[keras.Variable, bool]] = []
        self._logs: dict[str, tuple[keras.Metric, str | None] | None] = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Notes which tensors are metrics' results, so that they can be read again from the whole batch's state."""

        def note(metric: keras.Metric, values: Any) -> None:
            self._results.update({id(value): (value, metric, key) for key, value in _items(values)})

        with ExitStack() as stack:
            for metric in all_metrics(self._model):
                stack.enter_context(results_observed(metric, partial(note, metric)))
            yield

    def collect(self, node: NodeScope, logs: Mapping[str, Any]) -> list[tf.Tensor]:
        """Returns the tensors that the node adds to the sums, besides its gradients."""
        tensors, partitioner = [], node.partitioner
        known = {id(variable) for variable in metric_variables(self._model)}
        for key, (variable, tally) in node.tallies.items():
            if key not in known:
                raise FatalError(
                    f"The step updates {variable.path}, of a metric that the model does not hold. "
                    "Make the metric an attribute of the model, or list it in the state of vf.train."
                )
            self._targets.append((variable, key in node.divisors))
            tensors.append(partitioner.part(tally))
            tensors += [node.divisors[key]] if key in node.divisors else []
        for variable, change in node.changes.values():
            self._targets.append((variable, False))
            tensors.append(self._part_of_change(variable, change, node))
        updated = {
            metric.name: metric
            for metric in all_metrics(self._model)
            if any(id(variable) in node.tallies for variable in metric.variables)
        }
        watched = {id(metric) for _, metric, _ in self._results.values()}
        for name, value in logs.items():
            if id(value) in self._results:
                self._logs[name] = self._results[id(value)][1:]
            elif name in updated and id(updated[name]) not in watched and name.endswith("_loss"):
                self._logs[name] = updated[name], None  # Keras made this metric of one output during the trace.
            else:
                self._logs[name] = None
                with followed(partitioner):
                    tensors.append(partitioner.part(tf.reduce_mean(tf.cast(value, tf.float32))))
        return tensors

    def _part_of_change(self, variable: keras.Variable, change: tf.Tensor, node: NodeScope) -> tf.Tensor:
        """Returns the node's part of a change. One that ignores the rows is the first node's, to keep counts exact."""
        of_keras = any(
            type(layer).__module__.startswith("keras.") and any(variable is own for own in layer.weights)
            for layer in all_layers(self._model)
            if not isinstance(layer, keras.Model)
        )
        is_averaged = variable.aggregation == "mean" or variable.trainable or of_keras
        if node.partitioner.kind(change) is Replicated.FIXED and not is_averaged:
            return node.partitioner.collectives.on_first_node(change)
        return node.partitioner.part(change)

    def apply(self, sums: Iterator[tf.Tensor]) -> None:
        for variable, divided in self._targets:
            change = next(sums)
            if divided:
                change = tf.math.divide_no_nan(change, tf.cast(next(sums), change.dtype))
            variable.value.assign_add(change)

    def loss(self, number: Callable[[int], tf.Tensor], share: float) -> tf.Tensor:
        """Returns the loss of these sums alone, which cover this `share` of the batch.

        The logs cannot tell it, since they hold the mean over the epoch so far. `number` returns one of the collected
        tensors by its place. A custom step that logs no loss has a loss of 0.
        """
        places, count = {}, 0
        for variable, divided in self._targets:
            places[id(variable)], count = (count, divided), count + 1 + divided
        plain = [name for name, source in self._logs.items() if not source]
        for name in sorted((name for name in self._logs if "loss" in name), key=lambda name: name != "loss"):
            if not (source := self._logs[name]):
                return number(count + plain.index(name)) / share
            if isinstance(mean := source[0], keras.metrics.Mean) and {id(mean.total), id(mean.count)} <= places.keys():
                place, divided = places[id(mean.total)]
                total = tf.math.divide_no_nan(number(place) * share, number(place + 1)) if divided else number(place)
                return tf.math.divide_no_nan(total, number(places[id(mean.count)][0]))
        return tf.constant(0.0)

    def logs(self, sums: Iterator[tf.Tensor]) -> dict[str, tf.Tensor]:
        metrics = unique(source[0] for source in self._logs.values() if source)
        results = {id(metric): dict(_items(metric.result())) for metric in metrics}
        return {
            name: tf.convert_to_tensor(results[id(source[0])][source[1]]) if source else next(sums)
            for name, source in self._logs.items()
        }
