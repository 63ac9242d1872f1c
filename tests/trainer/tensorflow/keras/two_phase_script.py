"""A script with much of Keras in it: tf.data, validation, callbacks, two fits, a GAN, evaluate and predict."""

import json
import os
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, ops

import virtualflow as vf
from virtualflow.core import runtime

vf.init(seed=3)
CONTROL = Path(os.environ.get("CONTROL", "."))
ME = runtime.current().worker.config.id if runtime.current().worker else 0


def gate(name):
    """Keeps the job inside a run of cheap steps, slowly, until the test opens the gate."""

    def wait(batch, logs):
        if (CONTROL / f"hold-{name}").exists():
            (CONTROL / f"reached-{name}").touch()
            time.sleep(max(0.1, 20 / (STEPS - batch)))

    return wait


STEPS = 100
random = np.random.default_rng(0)
tokens = random.integers(1, 9, (4 * STEPS - 1, 6)) * (np.arange(6) < random.integers(0, 7, (4 * STEPS - 1, 1)))
dataset = tf.data.Dataset.from_tensor_slices((tokens, tokens)).shuffle(50).batch(4).prefetch(2)
list(dataset.take(1))

model = keras.Sequential(
    [
        layers.Embedding(9, 4, mask_zero=True),
        layers.Dropout(0.2),
        layers.Dense(9, "softmax", kernel_regularizer="l2"),
    ]
)
best = Path(tempfile.mkdtemp(dir=CONTROL)) / "best.weights.h5"  # Pods need share no volume.
in_epoch_three = callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: len(model.history.epoch) == 2 and gate("epoch-three")(batch, logs)
)
listeners = [
    callbacks.ModelCheckpoint(best, mode="max", save_best_only=True, save_weights_only=True),
    callbacks.CSVLogger(vf.output_dir() / "log.csv", append=True),
    callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
    callbacks.EarlyStopping(patience=2, min_delta=9),
]
options = {"validation_data": (tokens[:9], tokens[:9]), "virtual_nodes": 3, "verbose": 2}
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
first = vf.fit(model, dataset, epochs=9, callbacks=[*listeners, in_epoch_three], **options)
model.load_weights(best)
model.layers[0].trainable = False
model.compile("sgd", "sparse_categorical_crossentropy")
in_phase_two = callbacks.LambdaCallback(on_train_batch_end=gate("phase-two"))
second = vf.fit(model, dataset, callbacks=[*listeners, in_phase_two], **options)
model.load_weights(best)
score = vf.evaluate(model, tokens, tokens, batch_size=100, verbose=0)
predictions = vf.predict(model, tokens[:9], batch_size=4, verbose=0)

generator, critic = layers.Dense(9), layers.Dense(1)
optimizers = keras.optimizers.Adam(), keras.optimizers.Adam()


def gan_step(real):
    for layer, optimizer, sign in zip((critic, generator), optimizers, (1, -1), strict=True):
        with tf.GradientTape() as tape:
            loss = sign * ops.mean(critic(generator(keras.random.normal(ops.shape(real)))) - critic(real))
        vf.apply_gradients(optimizer, zip(tape.gradient(loss, layer.weights), layer.weights, strict=True))
    return {"loss": loss}


gan = vf.train(gan_step, predictions, state=[generator, critic, *optimizers], batch_size=4, virtual_nodes=3, verbose=0)
result = [vf.digest(model), first.history, second.history, score, predictions.tolist(), vf.digest(gan.model)]
(CONTROL / f"notes.result.{ME}").write_text(json.dumps(result) + "\n")
