"""Looking into one training step, for `virtualflow replay`."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.keras.export import Weights, export_weights
from virtualflow.plan.mapping import node_examples
from virtualflow.protocol.dissection import Gradients, NodeGradients
from virtualflow.step.batch import Batch, Layout
from virtualflow.step.compiled import CompiledStep
from virtualflow.step.sums import Sums, merged

WHOLE = -1


class Dissector:
    def __init__(self, step: CompiledStep, virtual_nodes: int) -> None:
        self._step, self._virtual_nodes = step, virtual_nodes
        self.batch: Batch
        self._losses: dict[int, float] = defaultdict(float)
        self._squares: dict[int, dict[str, float]] = defaultdict(dict)
        """By the node, and then by the layer, in the order of the backward pass."""

    def hear_sums(self, index: int, sums: Sums) -> None:
        self.hear_node(index, WHOLE, sums)

    def hear_node(self, index: int, node: int, sums: Sums) -> None:
        phase, squares = self._step.phases[index], self._squares[node]
        share = 1 if node == WHOLE else len(self._rows(node)) / self.batch.rows
        self._losses[node] = float(phase.loss(sums, share))
        for variable, gradient in reversed(phase.gradients(sums)):
            assert phase.update
            scale = float(phase.loss_scale()) * (share if phase.update.denominator is None else 1)
            if isinstance(gradient, tf.IndexedSlices):
                gradient = merged(gradient.indices, gradient.values).values
            layer = variable.path.rpartition("/")[0] or variable.path
            norm = float(np.linalg.norm(np.asarray(gradient).astype(np.float64))) / scale
            squares[layer] = squares.get(layer, 0) + norm * norm

    def findings(self) -> dict[str, Any]:
        def of_node(node: int) -> NodeGradients:
            rows, indexes = self._rows(node), self.batch.indexes
            examples = None if indexes is None else indexes[rows.start : rows.stop].tolist()
            return NodeGradients(**dict(self._gradients(node)), rows=len(rows), examples=examples)

        return {"batch": self._gradients(WHOLE), "virtual_nodes": list(map(of_node, range(self._virtual_nodes)))}

    def save(self, folder: Path, layout: Layout, weights: Weights) -> None:
        export_weights({"model": weights.save()}, folder / "before.weights.h5")
        nodes = [node for node in range(self._virtual_nodes) if self._rows(node)]
        leaves = [_joined(parts) for parts in zip(*map(self.batch.node, nodes), strict=True)]
        named = zip(("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(layout.nest(leaves)), strict=True)
        arrays: dict[str, Any] = {
            "/".join(map(str, path)): leaf
            for path, leaf in keras.tree.flatten_with_path(dict(named))
            if leaf is not None
        }
        arrays["virtual_node"] = np.array([node for node in nodes for _ in self._rows(node)])
        if self.batch.indexes is not None:
            arrays["examples"] = self.batch.indexes
        np.savez(folder / "batch.npz", **arrays)

    def _rows(self, node: int) -> range:
        return node_examples(self.batch.rows, self._virtual_nodes, node)

    def _gradients(self, node: int) -> Gradients:
        squares = self._squares[node]
        broken = (layer for layer, value in squares.items() if not math.isfinite(value))
        layer = next(broken, None) or max(squares, key=squares.__getitem__, default=None)
        norm, own = math.sqrt(sum(squares.values())), math.sqrt(squares[layer]) if layer else 0
        return Gradients(loss=self._losses[node], gradient_norm=norm, layer=layer, layer_norm=own)


def _joined(parts: tuple[Any, ...]) -> np.ndarray:
    """As an array that NumPy can load without unpickling. Ragged and sparse tensors are padded with zeros."""
    whole = tf.concat([tf.sparse.to_dense(p) if isinstance(p, tf.SparseTensor) else p for p in parts], 0)
    array = np.asarray(whole.to_tensor() if isinstance(whole, tf.RaggedTensor) else whole)
    return array.astype(bytes) if array.dtype.hasobject else array
