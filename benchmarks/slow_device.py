"""Trains as if on a slow GPU: each virtual node sleeps, one at a time, in place of computing."""

import argparse
import threading
import time

import keras
import numpy as np
import tensorflow as tf

import virtualflow as vf

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--node-seconds", type=float, required=True)
arguments = parser.parse_args()
device = threading.Lock()


def occupy(x):
    with device:
        time.sleep(arguments.node_seconds)
    return x


class Slow(keras.layers.Layer):
    """Passes its input on after occupying the pretended device for a while."""

    def call(self, x):
        # A Python function's output would count as mixing the rows, so the input only waits for the function.
        with tf.control_dependencies([tf.numpy_function(occupy, [x], x.dtype, stateful=False)]):
            return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


vf.init(seed=0)
x = np.random.default_rng(0).normal(size=(32 * arguments.steps, 8)).astype("float32")
model = keras.Sequential([keras.Input((8,)), Slow(), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
model.compile("adam", "mse")
vf.fit(model, x, x.sum(axis=1, keepdims=True), batch_size=32, verbose=0)
