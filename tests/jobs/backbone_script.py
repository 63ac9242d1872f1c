"""A large head on a larger, frozen backbone. Unless it is given its epochs, it trains while `slow` is there."""

import sys
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf

sys.path.insert(0, str(Path(__file__).parents[2]))
from testbed import faults

epochs = int(sys.argv[1]) if sys.argv[1:] else None
vf.init(seed=1)
faults.install()
random = np.random.default_rng(0)
x, y = random.normal(size=(60, 2048)).astype("float32"), random.integers(0, 10, 60)
backbone = keras.Sequential([keras.layers.Dense(2048, "relu") for _ in range(3)])
backbone.trainable = False
head = [keras.layers.Dense(1400, "relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((2048,)), backbone, *head, keras.layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])


def after_step(batch, logs):
    if (faults.CONTROL / "slow").exists() and not faults.is_following():
        time.sleep(0.15)


def after_epoch(epoch, logs):
    if epoch == 0:  # So a newcomer's own copy of this frozen weight is wrong.
        backbone.layers[0].kernel.assign(backbone.layers[0].kernel * 0.5)
    if not epochs and not (faults.CONTROL / "slow").exists():
        model.stop_training = True


callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_end=after_step, on_epoch_end=after_epoch),
    keras.callbacks.ReduceLROnPlateau(factor=0.9, patience=1),
]
settings = {"batch_size": 12, "epochs": epochs or 10**6, "validation_split": 0.2, "virtual_nodes": 3, "verbose": 0}
history = vf.fit(model, x, y, callbacks=callbacks, **settings)
faults.note("result", [vf.digest(model), history.history])
