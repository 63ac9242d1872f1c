"""Rewrites the function of a `tf.data` map so that it can be applied to any row by itself, on any worker.

What it draws with `tf.random` becomes a function of a key. The state of a Keras generator is only a counter. So if
every element makes the same draws, each can be given the count that it would have met in order, and the numbers are
those of `model.fit`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds, is_seed, stored_value, stores_seed
from virtualflow.backends.tensorflow.internals.tf_graphs import call_with_captures, is_none_spec
from virtualflow.backends.tensorflow.step.functions.function import inlining
from virtualflow.backends.tensorflow.step.functions.graphs import (
    hidden_randomness,
    operation_types,
    outline,
    writes_variables,
)
from virtualflow.backends.tensorflow.step.node.seeded_scope import SeededScope
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import globals_kept

_PLAIN = {"Placeholder", "Const", "Identity", "NoOp", "Cast", "OneHot"}
_BINARY = {"AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
_RESIZES = {"ResizeBilinear", "ResizeNearestNeighbor"}
_SHAPING = {"Shape", "Reshape", "EnsureShape", "ExpandDims", "Squeeze", "Transpose", "StridedSlice", "Slice", "Pack"}
_LIGHT = _PLAIN | _BINARY | _SHAPING | {"Unpack", "ConcatV2", "Pad", "ParseExampleV2", "DecodeRaw", "DecodeCSV"}


class _KeyedScope(SeededScope):
    """Derives a map's draws from a key. An element's maps share the key, so seeds and `place` tell draws apart."""

    def __init__(self, key: tf.Tensor, place: int) -> None:
        super().__init__(key)
        self.unseeded = place << 16

    def _place_of(self, variable: keras.Variable) -> int:
        with tf.init_scope():
            return 0 if variable is global_seeds() else int(stored_value(variable).numpy()[0])


class _CountedScope(keras.StatelessScope):
    """Gives Keras's generators the states that were passed in, and counts the draws from each."""

    def __init__(self, generators: Sequence[tf.Variable], states: tf.Tensor) -> None:
        super().__init__(collect_losses=True)
        self.draws: Counter[int] = Counter()
        self._places = {id(generator): place for place, generator in enumerate(generators)}
        self._states = states
        self._graph = tf.compat.v1.get_default_graph()

    def get_current_value(self, variable: keras.Variable) -> Any:
        stored = stored_value(variable)
        if (place := self._places.get(id(stored))) is None:
            return stored
        return tf.cast(self._states[place] + [0, self.draws[place]], stored.dtype)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, _ = update
        counts = is_seed(variable) and variable is not global_seeds() and id(stored_value(variable)) in self._places
        if not counts or tf.compat.v1.get_default_graph() is not self._graph:
            raise FatalError(f"{variable.path} does not just count the elements.")
        self.draws[self._places[id(stored_value(variable))]] += 1


@dataclass
class MapFunction:
    """The traced function of one map, whose result depends only on its element and its seeds."""

    stage: tf.data.Dataset
    traced: Any
    is_keyed: bool = False
    generators: list[tf.Variable] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)
    """How many draws one element makes from each of the generators."""

    @property
    def is_random(self) -> bool:
        return self.is_keyed or bool(self.generators)

    @property
    def is_light(self) -> bool:
        """Whether `tf.data` would map all rows about as fast as they can be handed out one by one."""
        return operation_types(self.traced.graph) <= _LIGHT

    @property
    def is_elementwise(self) -> bool:
        """Whether it is known to give each row of a batch the same bits with or without the others."""
        graph = self.traced.graph
        batched = [output for op in graph.get_operations() for output in op.outputs if op.type != "Const"]
        ranks = [{t.shape.rank for t in (*op.inputs, *op.outputs) if t.op.type != "Const"} for op in _binary(graph)]
        return (
            operation_types(graph) <= _PLAIN | _BINARY | _RESIZES
            and all(len(each) == 1 for each in ranks)
            and all(op.get_attr("axis") == -1 for op in graph.get_operations() if op.type == "OneHot")
            and all(tensor.shape.rank is not None for tensor in batched)
        )

    def __call__(self, seeds: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Applies it in a trace. `seeds` has the element's key in its first row, then the states of `generators`."""
        inputs = [seeds, *tensors] if self.is_random else list(tensors)
        results = tf.nest.flatten(call_with_captures(self.traced, inputs, self.traced.captured_inputs))
        return list(map(tf.ensure_shape, results, (spec.shape for spec in dense_specs(self.stage) or ())))


def _binary(graph: tf.Graph) -> list[tf.Operation]:
    return [operation for operation in graph.get_operations() if operation.type in _BINARY]


def dense_specs(dataset: tf.data.Dataset) -> list[tf.TensorSpec] | None:
    """Returns the types of an element's tensors, or None unless they are all ordinary tensors."""
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if not is_none_spec(spec)]
    is_dense = all(isinstance(spec, tf.TensorSpec) and spec.dtype not in (tf.variant, tf.resource) for spec in specs)
    return specs if is_dense else None


def detached(stage: tf.data.Dataset) -> MapFunction | None:
    """Returns the map's function, or None if its results may depend on the elements before."""
    [source], [traced] = tf_data.inputs_of(stage), tf_data.functions_of(stage)
    if not (dense_specs(stage) and dense_specs(source)):
        return None
    is_keyed = bool(hidden_randomness(traced.graph))
    if not is_keyed and not writes_variables(traced.graph):
        return None if traced.variables else MapFunction(stage, traced)  # A callback may change them.
    generators = [] if is_keyed else list(filter(stores_seed, traced.variables))
    given = tf_data.mapped_function(stage)
    function = getattr(given, "python_function", given)
    place = len(tf_data.stages_in(stage))
    scopes: list[Any] = []

    def seeded(seeds: tf.Tensor, element: Any) -> Any:
        scopes.append(_KeyedScope(seeds[0], place) if is_keyed else _CountedScope(generators, seeds[1:]))
        with scopes[-1]:
            return function(*element) if type(element) is tuple else function(element)

    seeds = tf.data.Dataset.from_tensors(tf.zeros([1 + len(generators), 2], tf.int64))
    global_seeds()
    try:
        with globals_kept():
            if not _still_traces_as(traced, source.map, given):
                return None
            [new] = tf_data.functions_of(inlining(tf.data.Dataset.zip((seeds, source)).map, seeded))
    except Exception:  # A scope has refused it, in whatever wrapping, or the variables that it reads are gone.
        return None
    if hidden_randomness(new.graph) or writes_variables(new.graph):
        return None
    return MapFunction(stage, new, is_keyed, generators, [scopes[-1].draws[i] for i in range(len(generators))])


def _still_traces_as(traced: Any, map_: Callable[..., tf.data.Dataset], function: Callable[..., Any]) -> bool:
    """Returns whether a new trace equals the first. A Python variable, such as a loop's, may have changed since."""
    [again] = tf_data.functions_of(map_(function))
    captures = [[id(each) for each in function.captured_inputs] for function in (traced, again)]
    return captures[0] == captures[1] and outline([traced.graph]) == outline([again.graph])
