"""The demo's Keras script: a CNN with batch norm and dropout, on the UCI handwritten digits (see README.md)."""

import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import virtualflow as vf

EPOCHS, BATCH_SIZE, TRAINING_ROWS = 20, 64, 1500

vf.init(seed=0)
rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype="float32")
x, y = rows[:, :64].reshape(-1, 8, 8, 1) / 16, rows[:, 64].astype("int32")


class Device(keras.layers.Layer):
    """With --flip-bits, it stands for a chip of the first worker that flips one bit of each value from some step on."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if "FAULTY_FROM_STEP" not in os.environ or vf.worker_id():
            return inputs
        is_faulty = model.optimizer.iterations + 1 >= int(os.environ["FAULTY_FROM_STEP"])
        flipped = tf.bitcast(tf.bitcast(inputs, tf.int32) ^ tf.where(is_faulty, 1 << 18, 0), tf.float32)
        return inputs + tf.stop_gradient(flipped - inputs)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.Flatten(),
        Device(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")


def linger(batch: int, logs: object) -> None:
    """Slows the steps down while the given file exists, since this model trains faster than a worker starts."""
    if Path(sys.argv[1]).exists():
        time.sleep(40 / (EPOCHS * -(-TRAINING_ROWS // BATCH_SIZE) + 1 - int(model.optimizer.iterations)))


slowly = keras.callbacks.LambdaCallback(on_train_batch_end=linger)
vf.fit(model, x[:TRAINING_ROWS], y[:TRAINING_ROWS], batch_size=BATCH_SIZE, epochs=EPOCHS, callbacks=[slowly])
if vf.is_chief():
    guesses = np.argmax(model(x[TRAINING_ROWS:]), axis=1)
    (vf.output_dir() / "accuracy.txt").write_text(f"{np.mean(guesses == y[TRAINING_ROWS:]):.1%}")
