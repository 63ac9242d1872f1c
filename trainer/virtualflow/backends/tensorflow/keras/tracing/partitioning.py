"""Partitioning a model's layers into pipeline stages, as `vf.fit(stages=...)` asks."""

import bisect
import difflib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.keras_models import all_layers, last_call
from virtualflow.backends.tensorflow.step.node.effects import unique
from virtualflow.core.errors import FatalError

_WHOLE = 10**6
"""Costs are counted in millionths of the model's, as integers, so that all workers cut in the same places."""


def has_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def partition(model: keras.Model, stages: Any) -> list[list[keras.Layer]]:
    """Takes the names of the layers to cut after, or a number of stages. Returns each stage's layers."""
    layers = unique(_layers(model))
    if isinstance(stages, list | tuple) and all(isinstance(name, str) for name in stages):
        ends = _named_ends(model, layers, stages)
    elif hasattr(stages, "__index__") and not isinstance(stages, bool) and 1 <= stages <= len(layers):
        ends = _balanced_ends(_costs(layers), int(stages))
    else:
        raise FatalError(
            f"stages is {stages!r}. Pass a list of the names of the layers to cut after, or a number of stages from 1 "
            f"to the model's {len(layers)} layers."
        )
    return [layers[start:end] for start, end in itertools.pairwise([0, *ends, len(layers)])]


def _layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers in the order of `model.summary(expand_nested=True)`, where each follows those that feed it."""
    if has_graph(layer):
        return [inner for own in layer.layers for inner in _layers(own)]
    return [] if isinstance(layer, keras.layers.InputLayer) else [layer]


def _named_ends(model: keras.Model, layers: list[keras.Layer], names: Sequence[str]) -> list[int]:
    places = {id(layer): index + 1 for index, layer in enumerate(layers)}
    known: dict[str, set[int]] = {}
    for layer in all_layers(model, include_self=False):
        if ends := [places[id(inner)] for inner in _layers(layer) if id(inner) in places]:
            known.setdefault(layer.name, set()).add(max(ends))
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            cure = f"Did you mean {close[0]!r}?" if close else "model.summary() lists them."
            raise FatalError(f"stages names {name!r}, which is no layer that the model can be cut after. {cure}")
        if len(known[name]) > 1:
            raise FatalError(f"stages names {name!r}, and several nested layers have that name. Rename one.")
        if len(layers) in known[name]:
            raise FatalError(f"stages names {name!r}, which ends the model. Name only the layers to cut after.")
    ends = sorted(min(known[name]) for name in names)
    if len(set(ends)) < len(ends):
        raise FatalError(f"stages is {list(names)}, which cuts twice in one place. Remove one of the two.")
    return ends


def _costs(layers: list[keras.Layer]) -> list[int]:
    """Returns each layer's share of the weights, plus its share of the arithmetic."""
    weights = [sum(math.prod(weight.shape) for weight in layer.weights) for layer in layers]
    work = list(map(_work, layers, weights))
    return [
        1 + _WHOLE * own // (sum(weights) or 1) + _WHOLE * done // (sum(work) or 1)
        for own, done in zip(weights, work, strict=True)
    ]


def _work(layer: keras.Layer, weights: int) -> int:
    """Estimates a layer's arithmetic. Most use each weight once at each position of an image or a sequence."""
    if (call := last_call(layer)) is None:
        return 0
    inputs, outputs = call

    def largest(tensors: Sequence[Any], axes: slice) -> int:
        return max((math.prod(length or 1 for length in tensor.shape[axes]) for tensor in tensors), default=1)

    positions = largest(inputs if isinstance(layer, keras.layers.RNN) else outputs, slice(1, -1))
    uses = 0 if isinstance(layer, keras.layers.Embedding) else weights * positions
    return uses + largest(outputs, slice(1, None))


def _balanced_ends(costs: list[int], stages: int) -> list[int]:
    """Returns the cuts that make the costliest stage cheapest."""
    sums = [0, *itertools.accumulate(costs)]

    def ends_within(limit: int) -> list[int]:
        ends = [0]
        for later in reversed(range(stages)):
            ends.append(min(bisect.bisect_right(sums, sums[ends[-1]] + limit) - 1, len(costs) - later))
        return ends[1:]

    return ends_within(
        bisect.bisect_left(range(sums[-1] + 1), len(costs), max(costs), key=lambda n: ends_within(n)[-1])
    )[:-1]
