"""Wrote the checkpoint beside it, at step 3. The checkpoint holds this file's hash, so neither may ever change."""

import os
import signal
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

vf.init(seed=0)
x = np.random.RandomState(0).normal(size=(40, 128)).astype("float32")
backbone = keras.layers.Dense(128, trainable=False, kernel_initializer="identity")
model = keras.Sequential([keras.Input((128,)), backbone, keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
steps = []


def after_step(batch, logs):
    steps.append(int(model.optimizer.iterations))
    if steps[-1] == int(os.environ.get("STOP_AT", 0)):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(3)


callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
history = vf.fit(model, x, x[:, :1], batch_size=8, epochs=2, virtual_nodes=2, callbacks=callbacks, verbose=0)
Path("result.txt").write_text(repr({"steps": steps, "losses": history.history["loss"]}))
