"""The layers of Keras that are split by what they are for, and not by the operations that they are made of."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from virtualflow.backends.tensorflow.internals.keras_models import layer_calls_wrapped, preprocesses
from virtualflow.backends.tensorflow.step.batch import is_composite
from virtualflow.backends.tensorflow.step.node.node_scope import NodeScope, current_node
from virtualflow.backends.tensorflow.step.sharding.kinds import Opaque, Replicated, Sharded
from virtualflow.backends.tensorflow.step.sharding.partitioner import Partitioner

FEW_ROWS = 16
"""Batch normalization over fewer rows can ruin a model."""

_ACROSS_ROWS = layers.MixUp, layers.CutMix
_CONTAINERS = layers.Pipeline, keras.utils.FeatureSpace


def normalizes_within_nodes(batch_size: int, virtual_nodes: int) -> bool:
    """Returns whether batch normalization takes each virtual node for a batch of its own.

    The answer changes the result, so it follows from the settings alone and never from a worker's memory.
    """
    return virtual_nodes == 1 or batch_size // virtual_nodes >= FEW_ROWS


def known_layers(node: NodeScope, norms_per_node: bool) -> AbstractContextManager[None]:
    """Surrounds a trace of the model. Batch normalization over the whole batch is split like any other code."""

    def call_layer(layer: Any, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        partitioner = node.partitioner
        if not (partitioner.divided and current_node() is node and node.at_top_level):
            return call(*arguments, **options)
        inputs = [value for value in keras.tree.flatten((arguments, options)) if tf.is_tensor(value)]
        is_norm = isinstance(layer, layers.BatchNormalization)
        if is_norm and layer.synchronized:
            with partitioner.per_node(False):
                return call(*arguments, **options)
        stays_in_node = norms_per_node if is_norm else _keeps_rows_apart(layer, inputs)
        if not (stays_in_node and (kind := _rows_of(partitioner, inputs))):
            return call(*arguments, **options)
        with partitioner.per_node():
            outputs = call(*arguments, **options)
        for output in filter(tf.is_tensor, keras.tree.flatten(outputs)):
            if is_composite(output):
                partitioner.mark_rows(output)
            elif partitioner.is_per_node(output):
                partitioner.mark(output, kind if output.shape[:1].num_elements() is None else Opaque.UNKNOWN)
        return outputs

    return layer_calls_wrapped(call_layer)


def _keeps_rows_apart(layer: Any, inputs: list[Any]) -> bool:
    """Returns whether this is a layer that treats each row by itself, with operations that no sharding rule follows."""
    if type(layer) in (layers.Dense, layers.Embedding):
        return any(map(is_composite, inputs))
    if not preprocesses(layer) or isinstance(layer, _ACROSS_ROWS + _CONTAINERS):
        return False
    if isinstance(layer, layers.TextVectorization):  # Without a length, it pads to the longest text that it is given.
        config = layer.get_config()
        return bool(config["output_mode"] != "int" or config["output_sequence_length"] or config["ragged"])
    # A layer for images takes three axes for one image.
    return not (hasattr(layer, "transform_images") and all((each.shape.rank or 0) <= 3 for each in inputs))


def _rows_of(partitioner: Partitioner, inputs: list[Any]) -> Sharded | None:
    """Returns how the inputs hold the node's rows along their first axis, or None if they do not."""
    kinds = set()
    for tensor in tf.nest.flatten(inputs, expand_composites=True):
        kind = partitioner.kind(tensor)
        if not (isinstance(kind, Replicated) and tensor.shape.is_fully_defined()):
            kinds.add(Sharded() if kind is Opaque.COMPONENT else kind)
    only = kinds.pop() if len(kinds) == 1 else None
    return only if isinstance(only, Sharded) and only.axis == 0 else None
