"""Two fits with code between them, which save files. Row 437 is damaged, and `CHANGE` says what else differs."""

import os

import keras
import numpy as np

import virtualflow as vf

CHANGE = os.environ.get("CHANGE")
vf.init(seed=5)
random = np.random.default_rng(0)
x, y = random.normal(size=(480, 5)).astype("float32"), random.normal(size=(480, 1)).astype("float32")
y[437] = 40
if CHANGE == "data":
    x[100, 2] += 1e-6


def after_step(batch, logs):
    if CHANGE == "variable" and int(model.optimizer.iterations) == 40:
        model.get_layer("hidden").bias.assign_add(np.full(8, 1e-7, "float32"))


model = keras.Sequential(
    [keras.Input((5,)), keras.layers.Dense(8, "tanh", name="hidden"), keras.layers.Dense(1, name="out")], name="net"
)
model.compile(keras.optimizers.SGD(0.02 if CHANGE == "settings" else 0.01, momentum=0.5), "mse")
callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_end=after_step),
    keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True),
    keras.callbacks.CSVLogger(vf.output_dir() / "log.csv"),
]
for _ in range(2):
    vf.fit(model, x, y, batch_size=16, shuffle=False, callbacks=callbacks)
    (vf.output_dir() / f"{vf.worker_id()}.txt").write_text(str(vf.evaluate(model, x, y)))
    model.set_weights([0.9 * weight for weight in model.get_weights()])
