"""Writes files from callbacks. The file `faults` has workers send themselves a signal as an epoch ends."""

import json
import os
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

CONTROL = Path(os.environ["CONTROL"])
vf.init(seed=1)
out = vf.output_dir()
log = (out / "notes.txt").open("a", buffering=1)


def misbehave(epoch, logs):
    faults = json.loads((CONTROL / "faults").read_text()) if (CONTROL / "faults").exists() else {}
    # It does not ask for the chief, so that the others are past this hook by the time it strikes.
    worker, number = faults.get(str(epoch), (None, 0))
    if worker == vf.worker_id():
        time.sleep(0.5)
        (CONTROL / f"fired.{epoch}").touch()
        os.kill(os.getpid(), number)
    while (CONTROL / "slow").exists() and epoch == 1:
        time.sleep(0.05)


def note(epoch, logs):
    if vf.is_chief():
        print(epoch, logs["loss"], file=log)
        (out / "plots" / f"{epoch}.txt").write_text(str(logs["loss"]))


if vf.is_chief():
    (out / "plots").mkdir(exist_ok=True)
x = np.random.default_rng(0).normal(size=(64, 200)).astype("float32")
backbone = keras.layers.Dense(200, "relu", trainable=False)
model = keras.Sequential([keras.Input((200,)), backbone, keras.layers.Dense(1)])
model.compile("adam", "mse")
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=misbehave),
    keras.callbacks.ModelCheckpoint(str(out / "{epoch}-{loss:.6f}.weights.h5"), save_weights_only=True),
    keras.callbacks.CSVLogger(str(out / "log.csv")),
    keras.callbacks.TensorBoard(str(out / "board"), write_graph=False, update_freq=1),
    keras.callbacks.LambdaCallback(on_epoch_end=note),
]
vf.fit(model, x, x.sum(1), batch_size=16, epochs=6, virtual_nodes=4, verbose=0, callbacks=callbacks)
