"""Two workers that disagree, in the way that the argument names."""

import itertools
import os
import sys

import keras
import numpy as np

import virtualflow as vf

vf.init()
x, own = (np.random.default_rng(seed).normal(size=(8, 2)) for seed in (0, os.getpid()))
data = [itertools.chain([(x, x)], itertools.repeat((own, own)))] if sys.argv[1] == "data" else [x, x]
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")


def until_both_train(epoch, logs):
    model.stop_training = not os.path.exists("control/slow")


callback = keras.callbacks.LambdaCallback(on_epoch_end=until_both_train)
vf.fit(model, *data, epochs=10**9, steps_per_epoch=1, callbacks=[callback], verbose=0)
if vf.is_chief():
    vf.evaluate(model, x, x)
