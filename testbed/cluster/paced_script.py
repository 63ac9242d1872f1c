"""A tiny training script that the tests steer through its pod's annotations.

With `hold`, a new worker waits before it starts. Without `hurry`, steps are so slow that the job outlasts any test.
"""

import time
from pathlib import Path


def annotated(name):
    return f'{name}="yes"' in Path("/pod/annotations").read_text().splitlines()


def main():
    while annotated("hold"):
        time.sleep(0.1)

    import keras
    import numpy as np

    import virtualflow as vf

    class Pace(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if not annotated("hurry"):
                time.sleep(0.5 if int(self.model.optimizer.iterations) < 240 else 5)

    vf.init(seed=0)
    x = np.random.default_rng(0).normal(size=(1270, 8)).astype("float32")
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    vf.fit(model, x, x.sum(axis=1, keepdims=True), epochs=8, callbacks=[Pace()])
    if vf.is_chief():
        (vf.output_dir() / "digest.txt").write_text(vf.digest(model))


if __name__ == "__main__":
    main()
