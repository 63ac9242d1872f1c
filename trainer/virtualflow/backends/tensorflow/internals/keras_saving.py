"""The layout of Keras's `.weights.h5` files, and which paths it takes for remote."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from operator import methodcaller
from pathlib import Path
from typing import Any

import keras
from keras.src.saving import saving_lib
from keras.src.utils import file_utils

from virtualflow.backends.tensorflow.internals.patching import replaced


class _RecordingStore(saving_lib.H5IOStore):
    """Takes the place of a weights file. Keras insists on this base class."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})


def weights_file_groups(
    model: keras.Model, skipped: Iterable[object], given: Sequence[tuple[keras.Layer, Mapping[str, Any]]] = ()
) -> dict[str, dict[str, Any]]:
    """Returns what `model.save_weights` would write, by HDF5 group and key, without the `skipped` objects.

    The layers that are `given` a group are not asked for theirs. Assumes that layers hand the store their variables
    themselves, so that nothing is copied.
    """
    store = _RecordingStore()
    with ExitStack() as stack:
        for layer, entries in given:
            stack.enter_context(replaced(layer, "save_own_variables", methodcaller("update", entries)))
        saving_lib._save_state(model, store, None, "", {id(item) for item in skipped})
    return {path: group for path, group in store.groups.items() if group}


def write_weights_file(path: Path, groups: Mapping[str, Mapping[str, Any]]) -> None:
    """Writes arrays, laid out as by `weights_file_groups`, as a file that `model.load_weights` reads."""
    store = saving_lib.H5IOStore(path, mode="w")
    try:
        for name, entries in groups.items():
            group = store.make(name)
            for key, array in entries.items():
                group[key] = array
    finally:
        store.close()


def is_remote_path(path: str) -> bool:
    """Returns whether Keras would open the path with `tf.io.gfile`."""
    return bool(file_utils.is_remote_path(path))
