"""A small model that trains slowly until the test takes away the file `slow`."""

import os
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

vf.init(exact="INEXACT" not in os.environ)
x = np.zeros((100_000, 128), "float32")
# Wide enough for three workers to scatter.
model = keras.Sequential([keras.Input((128,)), keras.layers.Dense(512), keras.layers.Dense(1)])
model.compile("adam", "mse")


def after_step(batch, logs):
    model.stop_training = not Path(os.environ["CONTROL"], "slow").exists()
    time.sleep(0.2)


vf.fit(model, x, x[:, 0], batch_size=16, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after_step)])
assert vf.predict(model, x[:20], verbose=0).shape == (20, 1)
