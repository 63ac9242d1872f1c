"""TensorFlow's random operations that keep a state of their own, as functions of a seed."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_raw = tf.raw_ops


def _shuffle(seed: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(value, seed)


def _multinomial(seed: tf.Tensor, logits: tf.Tensor, num_samples: Any, output_dtype: tf.DType | None) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, num_samples, seed, output_dtype or tf.int64)


def _gamma(seed: tf.Tensor, shape: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_gamma(_followed_by(shape, alpha), seed, alpha, dtype=alpha.dtype)


def _poisson(seed: tf.Tensor, shape: tf.Tensor, rate: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.random.stateless_poisson(_followed_by(shape, rate), seed, rate, dtype)


def _followed_by(shape: tf.Tensor, parameters: Any) -> tf.Tensor:
    """The stateful operations draw `shape` for each parameter. The stateless ones take the shape of the result."""
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda seed, shape, dtype: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomUniformInt": lambda seed, shape, minval, maxval: tf.random.stateless_uniform(
        shape, seed, minval, maxval, minval.dtype
    ),
    "RandomStandardNormal": lambda seed, shape, dtype: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda seed, shape, dtype: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "RandomShuffle": _shuffle,
    "Multinomial": _multinomial,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "SampleDistortedBoundingBoxV2": _raw.StatelessSampleDistortedBoundingBox,
}
"""The substitute for each type of operation. It takes `seed`, and the operation's other arguments by their names."""
