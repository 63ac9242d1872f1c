"""Looking into one training step, for `virtualflow replay`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.keras.state.export import Weights, export_weights
from virtualflow.backends.tensorflow.step.batch import Batch, Layout
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.sums import Sums, merged
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.protocol.replay_messages import Gradients, NodeGradients
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Overlap, Summands, Total

WHOLE = -1
MAX_ERROR = 300


class NodesFailed(Exception):
    pass


class EachNodeTried(GroupWrapper):
    """If a sum fails, it finds all the nodes that raise an error."""

    def __init__(self, group: Group, errors: dict[int, str]) -> None:
        super().__init__(group)
        self._errors = errors

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        try:
            return self.inner.sum(compute, words, overlap)
        except Exception:
            for node in self.nodes:
                try:
                    compute(node)
                except Exception as error:
                    lines = str(getattr(error, "message", error)).split("[[")[0].strip().splitlines()
                    self._errors[node] = f"{type(error).__name__}: {lines[-1].strip()[:MAX_ERROR] if lines else ''}"
            if self._errors:
                raise NodesFailed from None
            raise


class Dissector:
    def __init__(self, step: CompiledStep, virtual_nodes: int) -> None:
        self._step, self._virtual_nodes = step, virtual_nodes
        self.batch: Batch
        self.errors: dict[int, str] = {}
        self._losses: dict[int, float] = defaultdict(float)
        self._squares: dict[int, dict[int, dict[str, float]]] = defaultdict(dict)
        """By the node, the phase and the layer, which come in the order of the backward pass."""

    def hear_sums(self, index: int, sums: Sums) -> None:
        self.hear_node(index, WHOLE, sums)

    def hear_node(self, index: int, node: int, sums: Sums) -> None:
        phase = self._step.phases[index]
        share = 1 if node == WHOLE else len(self._rows(node)) / self.batch.rows
        self._losses[node] = float(phase.loss(sums, share))
        own: dict[str, float] = defaultdict(float)
        for variable, gradient in reversed(phase.gradients(sums)):
            assert phase.update
            scale = float(phase.loss_scale()) * (share if phase.update.denominator is None else 1)
            if isinstance(gradient, tf.IndexedSlices):
                gradient = merged(gradient.indices, gradient.values).values
            layer = variable.path.rpartition("/")[0] or variable.path
            norm = float(np.linalg.norm(np.asarray(gradient).astype(np.float64))) / scale
            own[layer] += norm * norm
        self._squares[node][index] = own

    def findings(self) -> dict[str, Any]:
        def of_node(node: int) -> NodeGradients:
            rows, indexes = self._rows(node), self.batch.indexes
            examples = None if indexes is None else indexes[rows.start : rows.stop].tolist()
            return NodeGradients(
                **dict(self._gradients(node)), rows=len(rows), examples=examples, error=self.errors.get(node)
            )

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
        if node in self.errors or (node == WHOLE and self.errors):
            return Gradients(loss=math.nan, gradient_norm=math.nan, layer=None, layer_norm=math.nan)
        squares: dict[str, float] = defaultdict(float)
        for layer, value in (item for phase in self._squares[node].values() for item in phase.items()):
            squares[layer] += value
        broken = (layer for layer, value in squares.items() if not math.isfinite(value))
        worst = next(broken, None) or max(squares, key=squares.__getitem__, default=None)
        norm, own = math.sqrt(sum(squares.values())), math.sqrt(squares[worst]) if worst else 0
        return Gradients(loss=self._losses[node], gradient_norm=norm, layer=worst, layer_norm=own)


def _joined(parts: tuple[Any, ...]) -> np.ndarray:
    """As an array that NumPy can load without unpickling. Ragged and sparse tensors are padded with zeros."""
    whole = tf.concat([tf.sparse.to_dense(p) if isinstance(p, tf.SparseTensor) else p for p in parts], 0)
    array = np.asarray(whole.to_tensor() if isinstance(whole, tf.RaggedTensor) else whole)
    return array.astype(bytes) if array.dtype.hasobject else array
