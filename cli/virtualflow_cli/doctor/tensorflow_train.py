"""The doctor's Keras script. Its arguments are a file for the result and, in a job, the job's folder.

The model has each kind of layer whose kernels could add in another order from run to run.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import virtualflow as vf
from virtualflow_cli.doctor.shared_checks import wait_for_all_workers


def main() -> None:
    vf.init(seed=0)
    tokens = np.random.default_rng(0).integers(0, 50, (640, 64))
    inputs = keras.Input((64,), dtype="int64")
    hidden = layers.Reshape((8, 8, 16))(layers.Embedding(50, 16)(inputs))
    hidden = layers.BatchNormalization()(layers.Conv2D(32, 3, activation="relu")(hidden))
    hidden = layers.Flatten()(layers.MaxPooling2D()(hidden))
    hidden = layers.Dropout(0.1)(layers.Dense(256, activation="relu")(hidden))
    model = keras.Model(inputs, layers.Dense(4)(hidden))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: wait_for_all_workers())]
    options = {"batch_size": 32, "epochs": 3, "virtual_nodes": 4, "whole_batch_loss": False, "verbose": 0}
    history = vf.fit(model, tokens, tokens[:, 0] % 4, callbacks=callbacks, **options)  # type: ignore[arg-type]
    Path(sys.argv[1]).write_text(json.dumps({"digest": vf.digest(model), "losses": history.history["loss"]}))


if __name__ == "__main__":
    main()
