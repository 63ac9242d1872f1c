"""The step of `vf.predict`, which gathers the virtual nodes' outputs and adds nothing up."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_models import concat_predictions
from virtualflow.backends.tensorflow.keras.tracing.compilation import (
    compiler_for,
    warn_of_undivided,
)
from virtualflow.backends.tensorflow.keras.tracing.known_layers import known_layers, normalizes_within_nodes
from virtualflow.backends.tensorflow.keras.tracing.out_of_memory import node_sample
from virtualflow.backends.tensorflow.keras.tracing.stage_placement import stages_of
from virtualflow.backends.tensorflow.step.batch import is_composite
from virtualflow.backends.tensorflow.step.compiled import Logs, Proceed
from virtualflow.backends.tensorflow.step.functions.graphs import refuse_hidden_state
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.node.node_scope import PLACE, NodeScope
from virtualflow.backends.tensorflow.step.node_inputs import node_inputs, sample_inputs
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.backends.tensorflow.step.sharding.partitioner import Indivisible
from virtualflow.core.codec import Tree
from virtualflow.core.data.source import Batch, Source
from virtualflow.core.errors import FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group


def _joined(outputs: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        if not is_composite(leaves[0]) and len({leaf.shape[1:] for leaf in leaves}) == 1:
            return np.concatenate(leaves)
        return concat_predictions([leaf if is_composite(leaf) else tf.constant(leaf) for leaf in leaves])

    return tf.nest.map_structure(join, *outputs)


class Forward:
    """A model's `predict_step`, compiled for one virtual node."""

    def __init__(self, model: keras.Model, source: Source, virtual_nodes: int) -> None:
        layout, sample = source.layout, node_sample(source, virtual_nodes)
        norms_per_node = normalizes_within_nodes(source.batch_size, virtual_nodes)

        def virtual_node(place: tf.Tensor, *leaves: Any) -> Any:
            node = NodeScope(place, leaves, self.divided, model.variables)
            with stages_of(model).tracing(), node, known_layers(node, norms_per_node):
                outputs = model.predict_step(layout.nest(leaves))
            for variable, _ in node.changes.values():
                raise FatalError(f"{variable.path} is changed by a prediction. Change it only if training is true.")
            node.partitioner.finish_with_rows(tf.nest.flatten(outputs, expand_composites=True))
            return outputs

        self.divided = virtual_nodes > 1
        try:
            self.function = NodeFunction(virtual_node, [PLACE], layout.specs, compiler_for(model))
        except Indivisible as cause:
            warn_of_undivided("predict", cause)
            self.divided = False
            self.function = NodeFunction(virtual_node, [PLACE], layout.specs, compiler_for(model))
        self._outputs = self.function.traced.structured_outputs
        refuse_hidden_state(self.function.traced.graph, "The model")
        self.function.try_compiling(*sample_inputs(sample))
        if any(output.shape.rank == 0 for output in tf.nest.flatten(self._outputs)):
            raise FatalError("The model predicts one number for a whole batch. Return a row for each example.")

    def nest(self, arrays: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._outputs, list(arrays), expand_composites=True)


class Predictions:
    """The step of `vf.predict`, which is also the part of its state that holds each node's outputs so far."""

    def __init__(self, forward: Forward, virtual_nodes: int) -> None:
        self._forward = forward
        self._virtual_nodes = virtual_nodes
        self.pieces: list[list[Any]] = []
        self.compiled = [forward.function.compiled]
        self.obstacle = forward.function.obstacle
        self.divided, self.rounds = forward.divided, 0

    def save(self) -> Tree:
        return list(self.pieces)

    def load(self, saved: Tree) -> None:
        self.pieces = list(saved)

    def check_settings(self, is_first_update: bool) -> None:
        pass

    def warm_up(self, sample: Batch, executor: Executor) -> None:
        executor.warm(lambda: self.dry_run(sample))

    def dry_run(self, sample: Batch) -> None:
        if inputs := sample_inputs(sample):
            self._forward.function(*inputs)

    def _predict(self, batch: Batch, stream: Stream, node: int) -> list[Any] | None:
        inputs = node_inputs(batch, stream, self._virtual_nodes, node, self._forward.divided)
        return inputs and [output.numpy() for output in self._forward.function(*inputs)]

    def run(
        self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed, observer: StepObserver
    ) -> Logs | None:
        results = group.gather(lambda node: (list(words), self._predict(batch, stream, node)))
        if not proceed([said for said, _ in results]):
            return None
        pieces = [piece for _, piece in results if piece is not None]
        self.pieces += pieces
        return {"outputs": self.joined(pieces)}

    def joined(self, pieces: Sequence[Sequence[Any]]) -> Any:
        return _joined([self._forward.nest(piece) for piece in pieces])
