"""Sorts a trainer's callbacks: most run on every worker and their state travels, and reporters run on the chief."""

from collections.abc import Callable
from typing import Any

import transformers

from virtualflow.core import runtime

_REPORTS = "on_log", "on_save", "on_evaluate", "on_predict", "on_train_end"


class OnChief(transformers.TrainerCallback):
    """Runs a callback that only reports, such as TensorBoard's, on whichever worker is the chief."""

    def __init__(self, callback: transformers.TrainerCallback) -> None:
        self.callback = callback
        self._has_begun = False
        for hook in _REPORTS:
            setattr(self, hook, self._forwarding(hook))

    def _forwarding(self, hook: str) -> Callable[..., None]:
        def forward(args: Any, state: Any, control: Any, **details: Any) -> None:
            if runtime.is_chief():
                if not self._has_begun:
                    common = {name: value for name, value in details.items() if name not in ("logs", "metrics")}
                    self.callback.on_train_begin(args, state, control, **common)
                self._has_begun = hook != "on_train_end"
                getattr(self.callback, hook)(args, state, control, **details)

        return forward


def for_job(callback: transformers.TrainerCallback) -> transformers.TrainerCallback:
    """Returns what takes the callback's place in a job."""
    if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
        return OnChief(callback)
    # A worker's output is a log, and a bar would also need a chief that stays from the first step to the last.
    return transformers.PrinterCallback() if type(callback) is transformers.ProgressCallback else callback


def has_state(callback: transformers.TrainerCallback) -> bool:
    """Returns whether the callback's attributes are part of the training state."""
    displays = OnChief, transformers.ProgressCallback
    is_stock = type(callback) in (transformers.DefaultFlowCallback, transformers.PrinterCallback)
    return not (is_stock or isinstance(callback, displays) or for_job(callback) is not callback)
