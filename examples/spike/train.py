"""Trains a CNN on the UCI handwritten digits, of which three images were scaled wrongly when they were stored."""

from importlib.resources import files

import keras
import numpy as np

import virtualflow as vf

vf.init(seed=0)
rows = np.loadtxt(str(files("virtualflow_cli") / "demo/digits.csv.gz"), delimiter=",", dtype="float32")
x, y = rows[:, :64].reshape(-1, 8, 8, 1) / 16, rows[:, 64].astype("int32")
damaged = [1203, 1441, 1688]
x[damaged] = 16 * (1 - x[damaged])

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10),
    ]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
vf.fit(model, x, y, batch_size=32, epochs=4, verbose=2)
