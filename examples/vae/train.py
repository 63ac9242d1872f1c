"""Trains a variational autoencoder that has its own train_step.

The data is Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence).
"""

import argparse

import keras
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf

PIXELS, LATENT = 28 * 28, 8


class Autoencoder(keras.Model):
    """Encodes an image as a distribution, and decodes a sample from it."""

    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input([PIXELS]), layers.Dense(256, "relu"), layers.Dense(2 * LATENT)])
        self.decoder = keras.Sequential([keras.Input([LATENT]), layers.Dense(256, "relu"), layers.Dense(PIXELS)])
        self.seeds = keras.random.SeedGenerator()
        self.means = [keras.metrics.Mean(name=name) for name in ("loss", "reconstruction", "divergence")]

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
            code = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
            reconstruction = ops.sum(ops.binary_crossentropy(images, self.decoder(code), from_logits=True), axis=1)
            divergence = ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1) / 2
            loss = ops.mean(reconstruction + divergence)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        for metric, value in zip(self.means, (reconstruction + divergence, reconstruction, divergence), strict=True):
            metric.update_state(value)
        return {metric.name: metric.result() for metric in self.means}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

vf.init(seed=0)
(images, _), _ = keras.datasets.fashion_mnist.load_data()
model = Autoencoder()
model.compile("adam")
history = vf.fit(model, images.reshape(-1, PIXELS) / 255, epochs=args.epochs, batch_size=128, virtual_nodes=4)
if vf.is_chief():
    model.decoder.save(vf.output_dir() / "decoder.keras")
