"""Layers with LoRA are exported as Keras saves them, though checkpoints do not store their merged kernels."""

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from tests.harness.sampling import quick_cases
from virtualflow.backends.tensorflow.keras.state.export import Weights, export_weights
from virtualflow.core import codec


def own_activation(x):
    return x * x


class OwnDense(layers.Dense):
    pass


class Bare(keras.Regularizer):
    """It has no config."""


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None)
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in found.items()}


@pytest.mark.parametrize("policy", quick_cases(["float32", "mixed_bfloat16"], 0))
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_merged_kernels_are_not_stored_and_are_exported_as_keras_saves_them(tmp_path, quantization, policy):
    stock = [
        layers.Embedding(300, 256, dtype=policy),
        layers.Dense(256, own_activation, kernel_regularizer=lambda kernel: 0.0, dtype=policy),
        layers.EinsumDense("abc,cde->abde", (None, 4, 64), bias_axes="de", dtype=policy),
        layers.Conv2D(32, 1, dtype=policy),
    ]
    model = keras.Sequential(
        [keras.Input((3,), dtype="int32"), *stock, OwnDense(2), layers.Dense(2, bias_regularizer=Bare())]
    )
    for layer in stock[:3] if quantization else ():
        layer.quantize(quantization)
    for layer in model.layers:
        layer.enable_lora(2, lora_alpha=3)
    weights = Weights(model)
    weights.note_frozen()
    weights.save()
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))

    saved = weights.save()
    assert codec.size(saved["weights_file"]) < 8000
    export_weights({"model": codec.from_bytes(codec.to_bytes(saved))}, tmp_path / "ours.weights.h5")
    model.save_weights(tmp_path / "keras.weights.h5")
    assert datasets(tmp_path / "ours.weights.h5") == datasets(tmp_path / "keras.weights.h5") != {}
