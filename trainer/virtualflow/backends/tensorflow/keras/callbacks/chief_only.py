"""Callbacks that only report, such as TensorBoard. They run on one worker, which changes when the chief does."""

from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_callbacks import set_batch_count
from virtualflow.core import runtime

CHIEF_ONLY = keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor
_SPANS = {f"on_{span}_{edge}": (span, edge) for span in ("train", "epoch", "test") for edge in ("begin", "end")}


class OnChief:
    """Runs a callback that only reports, on whichever worker is the chief."""

    def __init__(self, callback: keras.callbacks.Callback, model: keras.Model, batches: dict[str, int]) -> None:
        self._callback = callback
        self._model = model
        self._batches = batches
        self._active = False
        self._open: dict[str, tuple[Any, ...]] = {}

    def follow(self, chief: bool) -> None:
        """Starts the callback on a worker that has become the chief, and ends it on one that no longer is."""
        if chief and not self._active:
            self._callback.set_model(self._model)
            for span, arguments in self._open.items():
                getattr(self._callback, f"on_{span}_begin")(*arguments)
        elif self._active and not chief:
            for span in reversed(self._open):
                if span != "epoch":
                    getattr(self._callback, f"on_{span}_end")({})
        self._active = chief

    def call(self, hook: str, *arguments: Any) -> None:
        span, edge = _SPANS.get(hook, ("", ""))
        writes_batch = hook.endswith("batch_end") and getattr(self._callback, "update_freq", "epoch") != "epoch"
        if edge == "end" or writes_batch:
            self.follow(bool(runtime.is_chief()))
        if edge == "begin":
            self._open[span] = arguments
        # A worker that skipped an iteration by loading state has missed the hooks in it.
        elif edge == "end" and self._open.pop(span, None) is None and self._active:
            getattr(self._callback, f"on_{span}_begin")(*arguments)
        if self._active:
            for role, count in self._batches.items():
                set_batch_count(self._callback, role, count)
            getattr(self._callback, hook)(*arguments)
            if writes_batch:
                tf.summary.flush()  # The others take this point for written.
