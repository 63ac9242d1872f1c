"""Showing a step's batch, losses and gradients to the core's `Inspector`, for `virtualflow replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.keras.state.export import Weights, export_weights
from virtualflow.backends.tensorflow.step.batch import Layout
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.backends.tensorflow.step.phase import Phase
from virtualflow.backends.tensorflow.step.sums import Sums, merged
from virtualflow.core.audit.inspection import WHOLE_BATCH, Inspector
from virtualflow.core.data.source import Batch


class InspectingObserver(StepObserver):
    """Passes one step on to an inspector. Given a folder, it first saves the weights and the batch there."""

    def __init__(
        self, inspector: Inspector, phases: Sequence[Phase], layout: Layout, weights: Weights, save_in: Path | None
    ) -> None:
        self._inspector, self._phases = inspector, phases
        self._layout, self._weights, self._save_in = layout, weights, save_in

    def on_batch(self, batch: Batch) -> None:
        self._inspector.note_batch(batch.rows, batch.indexes)
        if self._save_in:
            export_weights({"model": self._weights.save()}, self._save_in / "before.weights.h5")
            self._inspector.save_batch(self._save_in, self._named_arrays(batch))

    def on_node(self, phase: int, node: int, sums: Sums) -> None:
        traced, share, scale = self._phases[phase], self._inspector.share(node), 1.0
        if traced.update:
            scale = float(traced.loss_scale()) * (share if traced.update.denominator is None else 1)
        gradients = (
            (variable.path.rpartition("/")[0] or variable.path, _values(gradient))
            for variable, gradient in reversed(traced.gradients(sums))
        )
        self._inspector.note_gradients(node, phase, float(traced.loss(sums, share)), gradients, scale)

    def on_sums(self, phase: int, sums: Sums) -> None:
        self.on_node(phase, WHOLE_BATCH, sums)

    def _named_arrays(self, batch: Batch) -> dict[str, np.ndarray]:
        leaves = [_joined(parts) for parts in zip(*map(batch.node, self._inspector.nodes_with_rows), strict=True)]
        data = keras.utils.unpack_x_y_sample_weight(self._layout.nest(leaves))
        named = keras.tree.flatten_with_path(dict(zip(("x", "y", "sample_weight"), data, strict=True)))
        return {"/".join(map(str, path)): leaf for path, leaf in named if leaf is not None}


def _values(gradient: tf.Tensor | tf.IndexedSlices) -> np.ndarray:
    is_sparse = isinstance(gradient, tf.IndexedSlices)
    return np.asarray(merged(gradient.indices, gradient.values).values if is_sparse else gradient)


def _joined(parts: tuple[Any, ...]) -> np.ndarray:
    """Returns one array that NumPy can load without unpickling. Ragged and sparse tensors are padded with zeros."""
    whole = tf.concat([tf.sparse.to_dense(p) if isinstance(p, tf.SparseTensor) else p for p in parts], 0)
    array = np.asarray(whole.to_tensor() if isinstance(whole, tf.RaggedTensor) else whole)
    return array.astype(bytes) if array.dtype.hasobject else array
