"""Trains and scores three models in turn. The arguments are the last one's epochs and learning rate."""

import sys

import keras
import numpy as np

import virtualflow as vf

vf.init()
x = np.random.default_rng(0).normal(size=(64, 100)).astype("float32")
y = np.tanh(x[:, :1] * np.arange(400, dtype="float32") / 400)
results = []
for epochs, rate in [(1, 0.01), (1, 0.01), sys.argv[1:]]:
    model = keras.Sequential([keras.Input([100]), keras.layers.Dense(400)])
    model.compile(keras.optimizers.Adam(float(rate)), "mse")
    history = vf.fit(model, x, y, epochs=int(epochs), virtual_nodes=2, verbose=0)
    predicted = vf.predict(model, x, verbose=0)
    results.append([history.history, vf.evaluate(model, x, y, verbose=0), float(predicted.sum()), vf.digest(model)])
if vf.is_chief():
    print("RESULTS", results)
