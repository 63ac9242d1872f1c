"""Batch normalization sees one virtual node at a time."""

import keras

from virtualflow import runtime
from virtualflow.compat.keras_models import all_layers
from virtualflow.errors import FatalError

FEW_ROWS = 16


def check_batch_norm(model: keras.Model, batch_size: int, virtual_nodes: int) -> None:
    layers = [
        each for each in all_layers(model) if isinstance(each, keras.layers.BatchNormalization) and each.trainable
    ]
    if virtual_nodes == 1 or not layers:
        return
    if synchronized := next((layer for layer in layers if layer.synchronized), None):
        raise FatalError(
            f"{synchronized.name} has synchronized=True, but statistics are not shared between virtual nodes. Set "
            "synchronized=False to normalize each node's rows, or use GroupNormalization or LayerNormalization."
        )
    if (rows := batch_size // virtual_nodes) < FEW_ROWS:
        runtime.current().warn(
            "SmallBatchNorm",
            f"{layers[0].name} normalizes over one virtual node, which has {rows} of the batch's {batch_size} rows. "
            f"With fewer than {FEW_ROWS}, the model may end far worse than with model.fit. Use fewer virtual nodes or "
            "a larger batch, or GroupNormalization or LayerNormalization.",
        )
