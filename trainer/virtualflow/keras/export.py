"""The model's part of the training state, which also says how its weights lie in a `.weights.h5` file."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np

from virtualflow.codec import Tree
from virtualflow.compat.attachments import attached
from virtualflow.compat.keras_metrics import all_metrics
from virtualflow.compat.keras_saving import weights_file_groups, write_weights_file
from virtualflow.keras.state import Variables, optimizers_of
from virtualflow.step.effects import unique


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
        model = attached(self._model, "exported_model", lambda: self._model)()
        groups = weights_file_groups(model, skipped=(*optimizers_of(model), *all_metrics(model)))
        indexes = {id(variable): index for index, variable in enumerate(self.variables)}
        return {
            path: {
                key: indexes[id(value)] if id(value) in indexes else keras.ops.convert_to_numpy(value)
                for key, value in group.items()
            }
            for path, group in groups.items()
        }


def export_weights(parts: Mapping[str, Tree], path: Path) -> None:
    """Writes a call's saved model as a file for `model.load_weights`. The optimizer's state is left out."""
    model = parts.get("model")
    if not isinstance(model, dict) or "weights_file" not in model:
        raise ValueError("The saved state holds no model. Choose a checkpoint that was written during or after vf.fit.")
    groups = {
        name: {
            key: np.asarray(model["values"][entry]) if isinstance(entry, int) else entry
            for key, entry in entries.items()
        }
        for name, entries in model["weights_file"].items()
    }
    write_weights_file(Path(path), groups)
