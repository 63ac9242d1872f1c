"""Passes data through a model's own preprocessor, such as that of a KerasHub task."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import Layout, is_composite, leaves_of, spec_of
from virtualflow.backends.tensorflow.step.functions.function import trace
from virtualflow.backends.tensorflow.step.functions.graphs import refuse_hidden_state
from virtualflow.backends.tensorflow.step.node.seeded_scope import SeededScope
from virtualflow.backends.tensorflow.step.sums import HOST
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.source import Batch, Source
from virtualflow.core.streams import Stream


def with_lists_as_arrays(nested: Any) -> Any:
    """Converts lists to arrays, because for KerasHub a list holds examples, and only tuples and dicts nest."""
    if isinstance(nested, dict):
        return {key: with_lists_as_arrays(part) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple(map(with_lists_as_arrays, nested))
    if not isinstance(nested, list):
        return nested
    return np.array(nested, object if isinstance(next(iter(keras.tree.flatten(nested)), 0), str | bytes) else None)


class Preprocessed:
    """A `Source` whose rows are preprocessed node by node, on the worker that needs them."""

    def __init__(self, source: Source, preprocess: Callable[..., Any], stream: Stream) -> None:
        self.batches, self.endless, self.batch_size = source.batches, source.endless, source.batch_size
        self.size, self.checksums, self.state = source.size, source.checksums, source.state
        self.ends_after = source.ends_after
        self._source = source
        self._stream = stream
        self._reader = ThreadPoolExecutor(1, "virtualflow-input")

        def of_node(key: tf.Tensor, *leaves: Any) -> Any:
            with SeededScope(key):
                result = preprocess(*keras.utils.unpack_x_y_sample_weight(source.layout.nest(leaves)))
            return keras.tree.lists_to_tuples(result)

        with tf.device(HOST):
            self._function = trace(of_node, [tf.TensorSpec([2], tf.int64), *source.layout.specs], autograph=True)
        refuse_hidden_state(self._function.graph, "The preprocessor")
        self.layout = Layout.of(self._function.structured_outputs, spec_of)

    def sample(self, rows: int) -> Leaves:
        return self._apply(self._source.sample(rows), Stream(()))

    def read(self, pass_index: int, index: int, nodes: range) -> Batch:
        batch = self._source.read(pass_index, index, nodes)

        def of_node(node: int) -> Leaves:
            return self._apply(batch.node(node), self._stream.at(pass_index, index, node))

        futures = {node: self._reader.submit(of_node, node) for node in nodes if node < batch.rows}
        return replace(batch, node=lambda node: (futures.get(node) or self._reader.submit(of_node, node)).result())

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._source.close()

    def _apply(self, leaves: Leaves, stream: Stream) -> Leaves:
        with tf.device(HOST):
            tensors = [leaf if is_composite(leaf) else tf.constant(leaf) for leaf in leaves]
            results = leaves_of(self._function(tf.constant(stream.key(), tf.int64), *tensors))
        return [leaf if is_composite(leaf) else np.asarray(leaf) for leaf in results]
