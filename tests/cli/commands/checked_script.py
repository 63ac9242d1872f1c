"""A script with every kind of state that has to travel. $BROKEN names a cure to take out, or a mistake to make."""

import collections
import os
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf
from virtualflow.core import script_state
from virtualflow.core.state import flat_values

BROKEN = os.environ["BROKEN"]
vf.init()
Best = collections.namedtuple("Best", "loss epoch")


class Note:
    def __init__(self, epoch):
        self.epoch = epoch


def flatten_as(kind, replacement):
    flatten = flat_values.Flattener.__call__

    def broken(self, value, above=()):
        return replacement(self, value) if isinstance(value, kind) else flatten(self, value, above)

    flat_values.Flattener.__call__ = broken


def leave_behind(self, value):
    return self._local(value)


if BROKEN == "attributes":
    flatten_as(keras.random.SeedGenerator, leave_behind)
    flatten_as(Best, lambda self, value: ("tuple", list(value)))
    flatten_as(Note, lambda self, value: None)
    flatten_as(np.ndarray, lambda self, value: self._local(value) if value.nbytes > 1 << 20 else ("array", value))
if BROKEN == "randomness":
    script_state.ScriptRandomness.load = lambda self, saved: None


class Keeper(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seeds, self.counts, self.first, self.note = keras.random.SeedGenerator(1), np.zeros(400_000), None, None

    def on_epoch_end(self, epoch, logs=None):
        self.seeds.next()
        self.counts += 1
        self.first, self.note = self.first or Best(logs["loss"], epoch), self.note or Note(epoch)
        self.started = time.time()
        losses.append(logs["loss"])


losses = []
x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
for _ in range(3):
    order = np.random.permutation(len(x))
    callbacks = [Keeper(), keras.callbacks.EarlyStopping("loss", patience=9), keras.callbacks.CSVLogger("log.csv")]
    vf.fit(model, x[order], x[order].sum(axis=1), epochs=1000, virtual_nodes=4, callbacks=callbacks, verbose=0)
    np.random.random(int(1000 * abs(float(model(x[:1])[0, 0]))))
Path("model.txt").write_text("barely trained")
