"""The inner state of Keras's callbacks, and how they write their files."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.patching import replaced

PER_WORKER_ATTRIBUTES = frozenset({"params", "_model", "min_delta", "monitor_op"})
"""The attributes that each worker sets for itself. Keras flips the sign of `min_delta` when it sets `monitor_op`."""

_BATCH_COUNTERS = {"train": "_global_train_batch", "test": "_global_test_batch"}


def set_batch_count(callback: keras.callbacks.Callback, role: str, count: int) -> None:
    """Sets how many train or test batches a `TensorBoard` has seen, which is its horizontal axis."""
    vars(callback)[_BATCH_COUNTERS[role]] = count


def saves_redirected(
    callback: keras.callbacks.ModelCheckpoint, model: keras.Model, save: Callable[..., None]
) -> AbstractContextManager[None]:
    """Makes the callback call `save(path, **options)`. Assumes that it writes only by the model's saving methods."""
    return replaced(model, "save_weights" if callback.save_weights_only else "save", save)


def forget_csv_columns(callback: keras.callbacks.CSVLogger) -> None:
    """Lets the next row's logs choose the columns, as `on_train_begin` does, but without opening the file."""
    callback.keys = None


def csv_row(callback: keras.callbacks.CSVLogger, with_header: bool, *epoch_and_logs: Any) -> str:
    """Returns what `on_epoch_end` would add to the file. Assumes that it makes a `writer` if it has none."""
    text = io.StringIO()
    callback.csv_file, callback.writer, callback.append_header = text, None, with_header
    callback.on_epoch_end(*epoch_and_logs)
    callback.csv_file = callback.writer = None
    return text.getvalue()
