"""Wrote the checkpoint beside it, at step 10. The checkpoint holds this file's hash, so neither may ever change."""

import os
import signal
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

vf.init(seed=0)
x = np.random.RandomState(0).normal(size=(40, 4)).astype("float32")
y = x[:, :1] * float(os.environ.get("SCALE", 1))
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, trainable=False), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.05), "mse")
steps = []


def after_step(batch, logs):
    steps.append(int(model.optimizer.iterations))
    if len(steps) == int(os.environ.get("STOP_AFTER", 0)):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(3)


def prune(batch, logs):
    if batch == 1:
        raise LookupError("pruned")


def unfreeze(epoch, logs):
    if epoch == 0:
        model.layers[0].trainable = True
        model.compile(keras.optimizers.Adam(0.05), "mse")


options = {"batch_size": 8, "epochs": 2, "virtual_nodes": 2, "verbose": 0}
try:
    vf.fit(model, x, y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=prune)], **options)
except LookupError as error:
    caught = str(error)
callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_step, on_epoch_end=unfreeze)
history = vf.fit(model, x, y, callbacks=[callback], **options)
Path("result.txt").write_text(repr({"caught": caught, "steps": steps, "losses": history.history["loss"]}))
