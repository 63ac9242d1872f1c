"""The inner state of Keras's callbacks, and how they write their files."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.patching import replaced

PER_WORKER_ATTRIBUTES = frozenset({"params", "_model", "min_delta", "monitor_op"})
"""Each worker sets these for itself. Keras flips the sign of `min_delta` when it first sets `monitor_op`."""

_BATCH_COUNTERS = {"train": "_global_train_batch", "test": "_global_test_batch"}


def set_batch_count(callback: keras.callbacks.Callback, role: str, count: int) -> None:
    """Sets how many train or test batches a `TensorBoard` has seen, which is its horizontal axis."""
    vars(callback)[_BATCH_COUNTERS[role]] = count


def saves_redirected(
    callback: keras.callbacks.ModelCheckpoint, model: keras.Model, save: Callable[..., None]
) -> AbstractContextManager[None]:
    """Makes it call `save(path, **options)`. Assumes that it writes only through the model's two saving methods."""
    return replaced(model, "save_weights" if callback.save_weights_only else "save", save)


def forget_csv_columns(callback: keras.callbacks.CSVLogger) -> None:
    """The next row's logs then choose them, as after `on_train_begin`, which would also open the file."""
    callback.keys = None


def csv_row(callback: keras.callbacks.CSVLogger, with_header: bool, *epoch_and_logs: Any) -> str:
    """What `on_epoch_end` would add to the file. Assumes that it makes a `writer` for `csv_file` if it has none."""
    text = io.StringIO()
    callback.csv_file, callback.writer, callback.append_header = text, None, with_header
    callback.on_epoch_end(*epoch_and_logs)
    callback.csv_file = callback.writer = None
    return text.getvalue()
