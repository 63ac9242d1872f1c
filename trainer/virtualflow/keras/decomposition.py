"""Finding how a user's loss or metric on a batch decomposes into its values on the batch's parts.

A small batch is tried whole and in pieces, and the results are compared.

Keras sums what `add_loss` is given, so a value may be a mean or a sum over the batch, and a wrong guess would be off by
the number of nodes. It may also be neither.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow import runtime
from virtualflow.compat.keras_losses import compiled_loss
from virtualflow.compat.keras_metrics import all_metrics, compiled_metrics, loss_tracker, own_variables
from virtualflow.compat.keras_models import all_layers, forward, using_moving_statistics
from virtualflow.errors import FatalError
from virtualflow.keras.objective import Objective, Rule, Term, from_keras
from virtualflow.keras.stage_placement import stages_of
from virtualflow.step.batch import Source, gather, rows_of
from virtualflow.step.effects import averaged_tallies, metric_variables
from virtualflow.step.function import trace
from virtualflow.step.node_scope import PLACE, NodeScope

_ROWS = 8


def warn_of_coupling(name: str, is_movable: bool) -> None:
    """`is_movable` tells whether it could be computed on the whole batch as it is."""
    runtime.current().warn(
        "CoupledLoss",
        f"{name} couples the examples of a batch, but sees one virtual node's at a time, so virtual_nodes changes its "
        f"meaning. To give it the whole batch, {'' if is_movable else 'make it a compiled loss and '}"
        "pass whole_batch_loss=True to vf.fit.",
    )


@dataclass
class _Trial:
    rows: int
    terms: list[list[float]]
    """For each term its value, then its numerator and denominator if it has them."""
    tallies: dict[int, Any]
    """The value of each metric's variable, by its `id`, after one update."""
    twice: dict[int, Any]
    """The same after a second update with the same rows."""


def _doubtful_metrics(model: keras.Model) -> list[keras.Metric]:
    compiled = compiled_metrics(model)
    known = [loss_tracker(model), compiled, *getattr(compiled_loss(model), "metrics", ())]
    known += [metric for metric in getattr(compiled, "metrics", ()) if from_keras(metric)]
    return [metric for metric in all_metrics(model) if metric not in known]


class _Probe:
    """Computes the loss terms and the metrics on chosen rows of a sample, and changes nothing."""

    def __init__(self, objective: Objective, source: Source, training: bool) -> None:
        self.terms: list[Term] = []
        self.averaged: set[int] = set()
        self._objective = objective
        self._layout = source.layout
        self._leaves = source.sample(max(_ROWS, math.ceil(source.batch_size / objective.virtual_nodes)))
        self.rows = rows_of(self._leaves)
        self._training = training
        with ExitStack() as stack:
            for layer in all_layers(objective.model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    stack.enter_context(using_moving_statistics(layer))
            self._function = trace(stages_of(objective.model).tracing()(self._compute), [PLACE, *self._layout.specs])

    def _compute(self, place: tf.Tensor, *leaves: Any) -> Any:
        objective, model = self._objective, self._objective.model
        self.terms = []

        def note(index: int, term: Term, alone: bool) -> tf.Tensor:
            self.terms.append(term)
            return term.value

        with NodeScope(place, None, model.variables, metric_variables(model)) as node:
            x, y, weights = objective.unpack(self._layout.nest(leaves))
            y_pred = forward(model, x, self._training)
            objective.loss(x, y, y_pred, weights, node, note)
            model.compute_metrics(x, y, y_pred, sample_weight=weights)
            once = {key: tally for key, (_, tally) in node.tallies.items()}
            self.averaged = averaged_tallies(model, node)
            model.compute_metrics(x, y, y_pred, sample_weight=weights)
            twice = {key: tally for key, (_, tally) in node.tallies.items() if tally is not once[key]}
        return [[tf.reduce_sum(term.value), *(term.ratio or ())] for term in self.terms], once, twice

    def run(self, rows: Sequence[int], key: int = 0) -> _Trial:
        indexes = np.array(rows, np.int64) % self.rows
        leaves = [gather(leaf, indexes) for leaf in self._leaves]
        place = tf.constant([key, key, len(rows), len(rows), 0], tf.int64)
        outputs = self._function(place, *(leaf if tf.is_tensor(leaf) else tf.constant(leaf) for leaf in leaves))
        return _Trial(len(rows), *tf.nest.map_structure(lambda tensor: tensor.numpy().astype(np.float64), outputs))


class _Comparison:
    """The sample whole, whole again with another random key, and split in two at two places."""

    def __init__(self, probe: _Probe, model: keras.Model) -> None:
        self._probe = probe
        rows = range(max(probe.rows, _ROWS))
        self.whole = probe.run(rows)
        self._again = probe.run(rows, key=1)
        self._splits = [[probe.run(rows[:at]), probe.run(rows[at:])] for at in (3, len(rows) - 2)]
        half = any("16" in layer.compute_dtype for layer in all_layers(model))
        self._tolerance = 2e-2 if half else 2e-3 if "GPU" in runtime.current().devices[0] else 1e-4

    def _close(self, left: Any, right: Any) -> bool:
        return bool(np.all(np.abs(left - right) <= self._tolerance * np.maximum(np.abs(left), np.abs(right)) + 1e-12))

    def _holds(self, index: int, rule: Rule) -> bool:
        def combined(pieces: list[_Trial]) -> float:
            terms = np.array([piece.terms[index] for piece in pieces])
            if rule == "ratio":
                return float(terms[:, 1].sum() / (terms[:, 2].sum() or 1))
            return float(terms[:, 0] @ [1 if rule == "sum" else piece.rows / self.whole.rows for piece in pieces])

        return all(self._close(combined(pieces), self.whole.terms[index][0]) for pieces in self._splits)

    def _repeated(self, index: int, times: int, keys: int = 1) -> float:
        """The term on a quarter of the sample, repeated. A mean stays the same and a sum grows, whatever the noise."""
        rows = [*range(self.whole.rows // 4)] * times
        return float(np.mean([self._probe.run(rows, key).terms[index][0] for key in range(keys)]))

    def rule(self, index: int, term: Term) -> Rule:
        value = self.whole.terms[index][0]
        if term.rule == "whole":
            return term.rule
        if not np.isfinite(value) or (value == 0 and term.rule is None):
            rule = term.rule or ("ratio" if term.ratio else "sum" if term.value.op.type == "Sum" else "mean")
            message = f"{term.name} is {value} on a trial batch, so it could not be checked. It is taken for a {rule}."
            runtime.current().warn("LossUnchecked", message)
            return rule
        if value != self._again.terms[index][0]:
            return term.rule or self._rule_despite_noise(index, term)
        candidates: list[Rule] = [term.rule] if term.rule else ["ratio", "mean", "sum"][term.ratio is None :]  # type: ignore[assignment]
        for candidate in candidates:
            if self._holds(index, candidate):
                return candidate
        return self._coupled_rule(index, term)

    def _rule_despite_noise(self, index: int, term: Term) -> Rule:
        if term.ratio and self._close(
            sum(piece.terms[index][2] for piece in self._splits[0]), self.whole.terms[index][2]
        ):
            return "ratio"
        return "sum" if abs(self._repeated(index, 4, 16)) > 2 * abs(self._repeated(index, 1, 16)) else "mean"

    def _coupled_rule(self, index: int, term: Term) -> Rule:
        once, twice, four_times = (self._repeated(index, times) for times in (1, 2, 4))
        mean, total = self._close(four_times, once), self._close(four_times, 4 * once)
        # Averaging the nodes would be no approximation of these, but another function, as it is for RMSE.
        is_statistic = mean and term.name.startswith("The loss")
        is_mixed = not (mean or total) and self._close(four_times + 2 * once, 3 * twice)
        if term.rule is None and term.call and (is_statistic or is_mixed):
            return "whole"
        if term.rule is None and is_mixed:
            raise FatalError(
                f"{term.name} adds a sum over the batch to a mean or a constant, and they split differently over "
                "virtual nodes. Give each to add_loss by itself, or make the sum a mean."
            )
        warn_of_coupling(term.name, bool(term.call))
        return term.rule or ("sum" if total and not mean else "mean")

    def check(self, metric: keras.Metric) -> None:
        for key in (id(variable) for variable in own_variables(metric) if id(variable) in self.whole.tallies):
            whole, averaged = self.whole.tallies[key], key in self._probe.averaged
            if not np.array_equal(whole, self._again.tallies[key]):
                continue
            sums = [
                sum(piece.tallies[key] * (piece.rows / self.whole.rows if averaged else 1) for piece in pieces)
                for pieces in self._splits
            ]
            # Signed values may cancel, so the pieces set the scale of the rounding.
            scale = sum(np.abs(piece.tallies[key]) for piece in self._splits[0])
            adds = all(self._close(total + scale * np.sign(whole), whole + scale * np.sign(whole)) for total in sums)
            if adds and self._close(self.whole.twice.get(key, 2 * whole), 2 * whole):
                continue
            if not isinstance(metric, keras.metrics.Mean):
                raise FatalError(
                    f"The metric {metric.name} does not keep sums over examples, so it cannot be combined over virtual "
                    "nodes. Make update_state only add to its variables, and do the rest in result(). "
                    "Or compute it in a callback, from vf.predict."
                )
            runtime.current().warn(
                "CoupledMetric",
                f"The metric {metric.name} is computed for each virtual node and averaged, which is not its value on "
                "the whole batch. Return a value for each example, or subclass keras.Metric and keep sums.",
            )
            return


@contextmanager
def _shaken(model: keras.Model) -> Iterator[None]:
    """Moves the weights a little, since a term that is zero at the start looks like a mean and like a sum."""
    before = [(weight, tf.identity(weight.value)) for weight in model.trainable_weights]
    try:
        for index, (weight, value) in enumerate(before):
            weight.assign(value + tf.random.stateless_normal(value.shape, [index, 0], 0, 0.1, value.dtype))
        yield
    finally:
        for weight, value in before:
            weight.assign(value)


def find_rules(objective: Objective, source: Source) -> dict[int, Rule]:
    """For an objective that has been traced. Warns of, or refuses, what neither splits nor goes whole."""
    model = objective.model
    metrics = _doubtful_metrics(model)
    if objective.virtual_nodes == 1 or (all(term.trusted for term in objective.terms) and not metrics):
        return {}
    # Without dropout the comparison is exact, but some layers add their loss only in training.
    probe = _Probe(objective, source, training=False)
    if len(probe.terms) < len(objective.terms) and objective.training:
        probe = _Probe(objective, source, training=True)
    doubtful = [(index, term) for index, term in enumerate(probe.terms) if not term.trusted]
    with ExitStack() as stack:
        comparison = _Comparison(probe, model)
        if any(comparison.whole.terms[index][0] == 0 for index, _ in doubtful):
            stack.enter_context(_shaken(model))
            comparison = _Comparison(probe, model)
        for metric in metrics:
            comparison.check(metric)
        rules = {index: comparison.rule(index, term) for index, term in doubtful}
    news = {index: rules[index] for index, term in doubtful if term.rule in (None, "whole")}
    return {index: rule for index, rule in news.items() if rule != "mean"}
