"""The script that the tests train: a small CNN with batch norm and dropout. It prints each epoch's digest.

Without --epochs it trains until the test takes away the file `slow`, so that it cannot end too soon on any machine.
"""

import argparse
import os
import time

import fake_devices
import faults
import keras
import numpy as np
import tensorflow as tf

import virtualflow as vf

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--virtual-nodes", type=int, default=8)
arguments = parser.parse_args()

if (faults.CONTROL / "two-threads").exists():
    tf.config.threading.set_intra_op_parallelism_threads(2)
if "AS_ON_GPUS" in os.environ:
    fake_devices.pretend_to_have_two_gpus()
if "STAGES" in os.environ:
    fake_devices.split_the_cpu_in_two()
vf.init(seed=1, exact="INEXACT" not in os.environ, xla="XLA" in os.environ or None)
faults.install()
if "AUTOGRAPH" in os.environ:
    tf.function(lambda: tf.constant(0))()

# Five batches of 40 and one of 3, which leaves some virtual nodes empty.
EXAMPLES, BATCH_SIZE = 203, 40
random = np.random.default_rng(0)
x, y = random.normal(size=(EXAMPLES, 8, 8, 1)).astype("float32"), random.integers(0, 10, EXAMPLES)


class NoteTraces(keras.layers.Layer):
    def call(self, inputs):
        faults.note("trace", None)
        return inputs


model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        NoteTraces(),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.BatchNormalization(),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.3),
        # Wide enough for the exchange to scatter.
        keras.layers.Dense(129 if (faults.CONTROL / "wider").exists() else 128, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])


def after_step(batch, logs):
    step = int(model.optimizer.iterations)
    faults.note("step", step)
    faults.reach("step")
    if (faults.CONTROL / f"drift.{faults.me()}").exists():  # As another processor's rounding would.
        model.layers[-1].bias.assign_add(np.full(10, 1e-6, "float32"))
        faults.note("drift", step)
    if (faults.CONTROL / "slow").exists():
        time.sleep(0.12)


def after_epoch(epoch, logs):
    print(vf.digest(model), logs["loss"])
    if not arguments.epochs and not (faults.CONTROL / "slow").exists():
        model.stop_training = True


history = vf.fit(
    model,
    x,
    y,
    batch_size=BATCH_SIZE,
    epochs=arguments.epochs or 10**6,
    virtual_nodes=arguments.virtual_nodes,
    callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=after_step, on_epoch_end=after_epoch)],
    verbose=0,
    stages=2 if "STAGES" in os.environ else None,
    whole_batch_loss=False,  # Its nodes have few rows, and a step is to be one exchange, as it is for most models.
)
faults.note("compiled", model._virtualflow_traces.by_kind["train"][1].compiled)
faults.note("homes", [weight.value.device[-1] for weight in model.weights])
faults.note("result", {"digest": vf.digest(model), "loss": history.history["loss"]})
if vf.is_chief():
    while (faults.CONTROL / "linger").exists():
        time.sleep(0.05)
    faults.reach("save")
    (vf.output_dir() / "digest.txt").write_text(vf.digest(model))
