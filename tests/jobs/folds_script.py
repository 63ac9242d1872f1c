"""Cross-validation, with a helper module and a cached dataset. Its chief dies once in a late fold."""

import json
import os
import signal
import time
from pathlib import Path

import folds_helper
import keras
import numpy as np
import tensorflow as tf

import virtualflow as vf

vf.init()
CONTROL, FOLDS = Path(os.environ["CONTROL"]), 7
random = np.random.default_rng(0)
x = random.normal(size=(64, 100)).astype("float32")
y = np.tanh(x[:, :1] * np.arange(400, dtype="float32") / 400)


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{vf.worker_id()}").open("a") as file:
        print(json.dumps(value), file=file)


class NoteTraces(keras.layers.Layer):
    def call(self, inputs, training=False):
        if training:
            note("trace", fold)
        return inputs


def die_once(epoch, logs):
    if fold == FOLDS - 1 and (CONTROL / "die").exists():
        time.sleep(2)  # For the checkpoint of the last fold.
        (CONTROL / "die").rename(CONTROL / "died")
        os.kill(os.getpid(), signal.SIGKILL)


note("scratch", [str(vf.scratch_dir()), os.listdir(vf.scratch_dir())])
cached = tf.data.Dataset.from_tensor_slices((x, y)).cache(str(CONTROL / "features")).batch(32)
results, kept = [], []
for fold in range(FOLDS):
    model = keras.Sequential([keras.Input([100]), NoteTraces(), keras.layers.Dense(400)])
    model.compile(keras.optimizers.Adam(folds_helper.RATE), "mse", metrics=["mae"])
    data = (cached,) if fold == FOLDS - 1 else (x, y)
    vf.fit(
        model,
        *data,
        epochs=2,
        verbose=0,
        virtual_nodes=2,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=die_once)],
    )
    scores, predicted = vf.evaluate(model, x, y, verbose=0), vf.predict(model, x, verbose=0)
    results.append([scores, float(predicted.sum()), vf.digest(model)])
    kept += [model] if fold == 1 else []
note("result", [results, vf.digest(kept[0])])
