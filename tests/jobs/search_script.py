"""A search whose first trial is pruned on every worker, and whose last on one. The second unfreezes a layer."""

import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

vf.init()
CONTROL = Path(os.environ.get("CONTROL", "."))
x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")


class Pruned(Exception):
    pass


def prune(trial, model, epoch):
    if epoch == 1 and (trial == 0 or (trial == 2 and vf.is_chief())):
        raise Pruned(trial)
    if trial == 1 and epoch == 0:
        model.layers[0].trainable = True
        model.compile(keras.optimizers.Adam(0.01), "mse")
    if trial == 1 and epoch == 1 and (CONTROL / "kill").exists() and vf.is_chief():
        (CONTROL / "kill").rename(CONTROL / "killed")
        os.kill(os.getpid(), signal.SIGKILL)
    if trial == 1 and epoch > 1 and (CONTROL / "slow").exists():
        time.sleep(2 ** (epoch / 10) / 8)


results = []
for trial, epochs in enumerate([3, 80, 3]):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(3, trainable=False), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: prune(trial, model, epoch))  # noqa: B023
    try:
        vf.fit(model, x, x[:, :1], batch_size=16, epochs=epochs, virtual_nodes=2, callbacks=[hook], verbose=0)
    except Pruned as pruned:
        results.append(f"pruned {pruned}")
    results.append(vf.digest(model))
if vf.is_chief():
    (CONTROL / "results").write_text(json.dumps(results))
