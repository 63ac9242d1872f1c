"""Showing progress to people, as Keras's bar on a terminal and as plain lines in a log."""

import math
import sys
import time
from typing import Any

import keras
import numpy as np

from virtualflow.core.logs import is_json, json_line

_LINE_SECONDS = 10.0


class Lines(keras.callbacks.Callback):
    """Prints a line for each epoch and, if `within_epochs`, one every few seconds."""

    def __init__(self, within_epochs: bool) -> None:
        super().__init__()
        self._within_epochs = within_epochs
        self._title = ""
        self._steps = 0
        self._last_epochs_steps = 0
        """What is shown as the length of an epoch, if the data does not tell it."""
        self._printed = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']} - "

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps = batch + 1
        is_last = self._steps == self.params["steps"]  # The end of the epoch or call prints its line.
        if self._within_epochs and not is_last and time.monotonic() - self._printed > _LINE_SECONDS:
            self._print(logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._title:
            self.on_train_batch_end(batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_train_batch_end(batch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1}/{self.params['epochs']} - "
        self._last_epochs_steps = self._steps
        self._print(logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._title:
            self._print(logs)

    def on_predict_end(self, logs: Any = None) -> None:
        self._print(None)

    def _print(self, logs: Any) -> None:
        self._printed = time.monotonic()
        values = "".join(f" - {name}: {_shown(value)}" for name, value in (logs or {}).items())
        values = "".join(character if character.isprintable() else " " for character in values)
        total = self.params["steps"] or (self._last_epochs_steps if self._steps <= self._last_epochs_steps else None)
        line = f"{self._title}step {self._steps}/{total or '?'}{values}"
        numbers = {
            name: value for name, value in (logs or {}).items() if isinstance(value, float) and math.isfinite(value)
        }
        print(json_line("INFO", line, metrics=numbers) if is_json() else line, flush=True)


def _shown(value: Any) -> str:
    return f"{np.mean(value):.4g}" if np.asarray(value).dtype.kind in "fiub" else str(value)


def display(verbose: int | str) -> list[keras.callbacks.Callback]:
    """Returns the callbacks that show progress for this value of `verbose`."""
    if not verbose:
        return []
    if (sys.stdout.isatty() or "ipykernel" in sys.modules) and not is_json():
        return [keras.callbacks.ProgbarLogger()]
    return [Lines(within_epochs=verbose != 2)]
