"""A tiny model with no hook on its batches. Unless it is given its epochs, it trains while `slow` is there."""

import sys
import time
from pathlib import Path

import keras
import numpy as np

import virtualflow as vf
from virtualflow.backends.tensorflow.keras.tasks import step_loop
from virtualflow.backends.tensorflow.step.multi_step import MultiStep

sys.path.insert(0, str(Path(__file__).parents[2]))
from testbed import faults

epochs = int(sys.argv[1]) if sys.argv[1:] else None
step_loop.QUICK_SECONDS = 0 if epochs else 60  # The reference run takes single steps. No machine is too slow.
multi_step = MultiStep.__call__


def noting(self, *arguments):
    logs = multi_step(self, *arguments)
    faults.note("execution", len(logs[0]))
    return logs


def after_epoch(epoch, logs):
    if not epochs:
        time.sleep(0.5)  # The reference run has to take each of these steps singly.
        model.stop_training = not (faults.CONTROL / "slow").exists()


MultiStep.__call__ = noting
vf.init(seed=1)
x = np.random.default_rng(0).normal(size=(2000, 4)).astype("float32")
model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile("adam", "mse")
callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=after_epoch)]
history = vf.fit(
    model, x, x.sum(1), batch_size=4, epochs=epochs or 10**6, virtual_nodes=2, callbacks=callbacks, verbose=0
)
faults.note("result", [vf.digest(model), history.history])
