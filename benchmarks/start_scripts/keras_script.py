"""A small CNN in Keras for `benchmarks.starts`. It trains until it is killed. With `compiled` it uses XLA."""

import sys
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf
from benchmarks.turns import log_step

vf.init(xla="compiled" in sys.argv or None)
random = np.random.default_rng(0)
x, y = random.normal(size=(2048, 28, 28, 1)).astype("float32"), random.integers(0, 10, 2048)
layers = [keras.layers.Conv2D(8, 3, 2, activation="relu"), keras.layers.Conv2D(16, 3, 2, activation="relu")]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Flatten(), keras.layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")


def after_step(batch, logs):
    log_step(Path(), int(model.optimizer.iterations))
    time.sleep(0.05)  # As on a GPU, a member leaves the processor to a newcomer.


callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
vf.fit(model, x, y, batch_size=64, epochs=10**6, virtual_nodes=2, callbacks=[callback], verbose=0)
