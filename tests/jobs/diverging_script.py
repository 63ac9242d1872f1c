"""Its learning rate becomes infinite in step 7, and it lingers so that checkpoints are written before and after."""

import time

import keras
import numpy as np

import virtualflow as vf

vf.init()
x = np.random.default_rng(0).normal(size=(8, 3))
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3)])
model.compile("sgd", "mse")
diverge = keras.callbacks.LearningRateScheduler(lambda epoch: np.inf if epoch == 3 else 0.1)
linger = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.3))
vf.fit(model, x, x, batch_size=4, epochs=12, callbacks=[diverge, linger], verbose=0)
