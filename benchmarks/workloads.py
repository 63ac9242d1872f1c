"""Defines the models of the speed benchmarks, with random data. All classify into ten classes."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.shapes import SHAPES


def tiny() -> keras.Model:
    return keras.Sequential([keras.Input((16,)), layers.Dense(32, activation="relu"), layers.Dense(10)])


def cnn(side: int, filters: tuple[int, ...], head: Callable[[], layers.Layer]) -> keras.Model:
    model = keras.Sequential([keras.Input((side, side, 1))])
    for count in filters:
        model.add(layers.Conv2D(count, 3, padding="same"))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    for layer in (head(), layers.Dense(128, activation="relu"), layers.Dropout(0.3), layers.Dense(10)):
        model.add(layer)
    return model


def transformer(depth: int) -> keras.Model:
    tokens = keras.Input((64,), dtype="int32")
    hidden = layers.Embedding(2000, 128)(tokens)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(4, 32, dropout=0.1)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        hidden = layers.LayerNormalization()(hidden + layers.Dense(128)(layers.Dense(512, activation="relu")(hidden)))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(hidden)))


def mlp(width: int, depth: int) -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((512,)), *hidden, layers.Dense(10)])


def with_lora() -> keras.Model:
    model = mlp(2048, 7)
    for layer in model.layers[:-1]:
        layer.enable_lora(8)
    return model


def with_frozen_backbone() -> keras.Model:
    model = mlp(2048, 7)
    for layer in model.layers[:-1]:
        layer.trainable = False
    return model


def embedding() -> keras.Model:
    table = layers.Embedding(500_000, 64)
    head = [layers.Flatten(), layers.Dense(128, activation="relu"), layers.Dense(10)]
    return keras.Sequential([keras.Input((16,), dtype="int32"), table, *head])


class Device(layers.Layer):
    """Stands in for a GPU. It takes 10 ms forwards and 20 ms backwards, for one virtual node at a time."""

    def build(self, shape: object) -> None:
        self.sleep = partial(_sleep, threading.Lock())

    def call(self, x: tf.Tensor) -> tf.Tensor:
        def occupy(value: tf.Tensor, seconds: float) -> tf.Tensor:
            passed = tf.numpy_function(self.sleep, [value, seconds], value.dtype, stateful=False)
            return tf.ensure_shape(passed, value.shape)

        return tf.custom_gradient(lambda value: (occupy(value, 0.01), lambda back: occupy(back, 0.02)))(x)


def _sleep(lock: AbstractContextManager[object], value: np.ndarray, seconds: float) -> np.ndarray:
    with lock:
        time.sleep(float(seconds))
    return value


def sleeping() -> keras.Model:
    return keras.Sequential([keras.Input((16,)), layers.Dense(10), Device(), layers.Dense(10), Device()])


MODELS: dict[str, Callable[[], keras.Model]] = {
    "tiny": tiny,
    "cnn": partial(cnn, 28, (32, 64), layers.Flatten),
    "all-conv": partial(cnn, 28, (32, 64), layers.GlobalAveragePooling2D),
    "wide-cnn": partial(cnn, 96, (32, 32, 32), layers.GlobalAveragePooling2D),
    "transformer": partial(transformer, 2),
    "deep-transformer": partial(transformer, 8),
    "sleeping": sleeping,
    "mlp-3m": partial(mlp, 576, 9),
    "mlp-5m": partial(mlp, 2048, 2),
    "mlp-25m": partial(mlp, 2048, 7),
    "mlp-25m-lora": with_lora,
    "mlp-25m-head": with_frozen_backbone,
    "mlp-40m": partial(mlp, 3584, 4),
    "mlp-50m": partial(mlp, 4096, 4),
    "mlp-100m": partial(mlp, 4096, 7),
    "embedding": embedding,
    "embedding-sgd": embedding,
}


@dataclass
class Workload:
    """Holds a compiled model with its data."""

    model: keras.Model
    x: np.ndarray
    y: np.ndarray
    batch_size: int


def load(name: str, **compiled: object) -> Workload:
    model = MODELS[name]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd" if name.endswith("-sgd") else "adam", loss, **compiled)
    return Workload(model, *SHAPES[name].data(), SHAPES[name].batch_size)
