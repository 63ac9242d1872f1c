"""Trains a small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence).

Run it as a job with job.yaml, or alone with `python train.py`. Both give the same weights.
"""

import argparse
import gzip
import math
from pathlib import Path

import keras
import numpy as np
from keras import layers

import virtualflow as vf

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist puts it here.
BATCH_SIZE = 256
VIRTUAL_NODES = 8


def load_data():
    if not DEBIAN_DATA.is_dir():
        return keras.datasets.fashion_mnist.load_data()

    def read(name, header_bytes):
        return np.frombuffer(gzip.decompress((DEBIAN_DATA / name).read_bytes()), np.uint8, offset=header_bytes)

    return [
        (read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1-ubyte.gz", 8))
        for part in ("train", "t10k")
    ]


def build_model(steps):
    model = keras.Sequential([keras.Input((28, 28)), layers.Reshape((28, 28, 1)), layers.Rescaling(1 / 255)])
    for filters in (16, 32):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        model.add(layers.MaxPooling2D())
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(128, activation="relu"))
    model.add(layers.Dropout(0.2))
    model.add(layers.Dense(10))
    model.compile(
        optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, steps)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--examples", type=int, help="use only this many training and test examples")
    args = parser.parse_args()

    vf.init(seed=0)
    (x, y), (x_test, y_test) = ((x[: args.examples], y[: args.examples]) for x, y in load_data())
    model = build_model(steps=args.epochs * math.ceil(len(x) / BATCH_SIZE))
    vf.fit(model, x, y, epochs=args.epochs, batch_size=BATCH_SIZE, virtual_nodes=VIRTUAL_NODES)
    _, accuracy = vf.evaluate(model, x_test, y_test, batch_size=BATCH_SIZE, verbose=0)

    if vf.is_chief():
        print(f"test accuracy: {accuracy:.4f}")
        model.save(vf.output_dir() / "model.keras")


if __name__ == "__main__":
    main()
