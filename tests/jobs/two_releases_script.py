"""Trains on the release in the folder that the file `source` names, or else on this one.

It uses only public names, and trains until the test takes away the file `slow`, or for the epochs in its argument.
"""

import json
import os
import runpy
import sys
import time
import types
from pathlib import Path

CONTROL = Path(os.environ["CONTROL"])
WORKER = json.loads(os.environ.get("VIRTUALFLOW_WORKER", "{}")).get("id")
if (CONTROL / "source").exists():
    sys.path[:0] = [str(Path((CONTROL / "source").read_text(), part)) for part in ("api", "trainer")]

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

import virtualflow as vf  # noqa: E402
from virtualflow_api import __version__  # noqa: E402


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{WORKER}").open("a") as file:
        print(json.dumps(value), file=file)


def after_step(batch, logs):
    note("step", int(model.optimizer.iterations))
    if (CONTROL / "slow").exists():
        time.sleep(0.1)  # Keeps the undisturbed run short.


def after_epoch(epoch, logs):
    model.stop_training = not sys.argv[1:] and not (CONTROL / "slow").exists()


vf.init(seed=1)
note("release", __version__)
if __version__ == "0.3.0":  # It left the order of some sums to TensorFlow, and so rounded differently.
    internals = Path(__file__).parents[2] / "trainer/virtualflow/backends/tensorflow/internals"
    patching = types.SimpleNamespace(**runpy.run_path(str(internals / "patching.py")))
    sys.modules["virtualflow.backends.tensorflow.internals.patching"] = patching
    sums = runpy.run_path(str(internals / "tf_sums.py"))
    sums["fix_order_of_sums"](True)
x = np.random.default_rng(0).normal(size=(43, 4)).astype("float32")
hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(4)])
model.compile("adam", "mse")

# A first call, so that a worker that resumes needs the checkpoint's journal as well as its state.
settings = {"virtual_nodes": 4, "verbose": 0, "whole_batch_loss": False}  # 0.3.0 normalizes within any node.
vf.fit(model, x, x, batch_size=16, **settings)
callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_step, on_epoch_end=after_epoch)
epochs = int(sys.argv[1]) if sys.argv[1:] else 10**6
dataset = tf.data.Dataset.from_tensor_slices(x).shuffle(43).map(lambda row: (tf.sin(row) / 3, row)).batch(16)
vf.fit(model, dataset, epochs=epochs, callbacks=[callback], **settings)
print(vf.digest(model))
