"""A script in which some worker's device is wrong. `KIND` chooses the model and the data, and `FAULT` how it fails."""

import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import virtualflow as vf

KIND, FAULT, FROM = os.environ.get("KIND"), os.environ.get("FAULT"), int(os.environ.get("FROM", 0))
vf.init(seed=3, exact=FAULT != "inexact")
is_faulty = vf.worker_id() == int(os.environ.get("WHO", 0))
random = np.random.default_rng(vf.worker_id() if FAULT == "data" else 0)
x, y = random.normal(size=(96, 6)).astype("float32"), random.normal(size=(96, 6)).astype("float32")


class Device(keras.layers.Layer):
    def call(self, inputs):
        if not (is_faulty and FAULT in ("lasting", "nan", "recurring")):
            return inputs
        if FAULT == "recurring":
            return inputs * tf.where((model.optimizer.iterations + 1) % FROM == 0, 1.001, 1.0)
        return inputs * tf.where(model.optimizer.iterations + 1 >= FROM, np.nan if FAULT == "nan" else 1.001, 1.0)

    def compute_output_shape(self, shape):
        return shape


def contrastive(targets, outputs):
    logits = tf.matmul(targets, outputs, transpose_b=True)
    return keras.losses.sparse_categorical_crossentropy(tf.range(tf.shape(logits)[0]), logits, from_logits=True)


def after_step(batch, logs):
    if is_faulty and FAULT == "memory" and int(model.optimizer.iterations) == FROM:
        model.layers[-1].bias.assign_add(np.full(6, 1e-6, "float32"))
    time.sleep(0.1 if Path(os.environ["CONTROL"], "slow").exists() else 0)


layers = [keras.layers.Dense(16, "relu"), Device(), keras.layers.Dropout(0.2), keras.layers.Dense(6)]
if KIND == "normalized":
    layers.insert(1, keras.layers.BatchNormalization())
model = keras.Sequential([keras.Input((6,)), *layers])
model.compile("adam", contrastive if KIND == "coupled" else "mse")
data = {"x": x, "y": y, "batch_size": 12}
if KIND == "coupled":
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96)
    data = {"x": rows.map(lambda x, y: (x + tf.random.normal([6]), y)).batch(12)}
callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_end=after_step),
    keras.callbacks.ModelCheckpoint(str(vf.output_dir() / "{epoch}-{loss:.8f}.weights.h5"), save_weights_only=True),
    keras.callbacks.CSVLogger(str(vf.output_dir() / "log.csv"), append=True),
    keras.callbacks.TensorBoard(str(vf.output_dir() / "board"), write_graph=False),
]
vf.fit(model, **data, epochs=8, verbose=0, callbacks=callbacks)
