"""The model's part of the training state, which also says how its weights lie in a `.weights.h5` file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
from keras.src.saving import saving_lib

from virtualflow.keras.state import Variables, optimizers_of
from virtualflow.step.effects import all_metrics, unique
from virtualflow.task import Tree


class _Recorder(saving_lib.H5IOStore):
    """Stands in for a weights file. Keras insists on this base class."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.groups.setdefault(path, {})


class Weights(Variables):
    def __init__(self, model: keras.Model) -> None:
        super().__init__("model", unique(model.variables))
        self._model = model
        self._file: Tree = None

    def save(self) -> Tree:
        """In `weights_file`, an entry is an index into `values`, or an array that a layer works out when saved."""
        file = self._file or self._record()
        if all(isinstance(entry, int) for group in file.values() for entry in group.values()):
            self._file = file
        return {**super().save(), "weights_file": file}

    def _record(self) -> Tree:
        model = getattr(self._model, "_virtualflow_exported", lambda: self._model)()
        recorder = _Recorder()
        skipped = {id(item) for item in (*optimizers_of(model), *all_metrics(model))}
        saving_lib._save_state(model, recorder, None, "", skipped)
        indexes = {id(variable): index for index, variable in enumerate(self.variables)}
        return {
            path: {
                key: indexes[id(value)] if id(value) in indexes else keras.ops.convert_to_numpy(value)
                for key, value in group.items()
            }
            for path, group in recorder.groups.items()
            if group
        }


def export_weights(parts: Mapping[str, Tree], path: Path) -> None:
    """Writes a call's saved model as a file for `model.load_weights`. The optimizer's state is left out."""
    model = parts.get("model")
    if not isinstance(model, dict) or "weights_file" not in model:
        raise ValueError("The saved state holds no model. Choose a checkpoint that was written during or after vf.fit.")
    store = saving_lib.H5IOStore(Path(path), mode="w")
    try:
        for name, entries in model["weights_file"].items():
            group = store.make(name)
            for key, entry in entries.items():
                group[key] = model["values"][entry] if isinstance(entry, int) else entry
    finally:
        store.close()
