"""Elastic Keras training that ends with the same weights, bit for bit, on any number of workers."""

from virtualflow import startup  # noqa: F401  First, since it names what the other imports would fail on.
from virtualflow.data.examples import Examples
from virtualflow.data.tfrecords import TFRecords
from virtualflow.keras.custom import apply_gradients
from virtualflow.keras.fit import fit
from virtualflow.keras.inference import evaluate, predict
from virtualflow.keras.loop import train
from virtualflow.keras.state import digest
from virtualflow.runtime import init, is_chief, output_dir

__all__ = [
    "Examples",
    "TFRecords",
    "apply_gradients",
    "digest",
    "evaluate",
    "fit",
    "init",
    "is_chief",
    "output_dir",
    "predict",
    "train",
]
