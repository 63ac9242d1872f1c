"""Plain attributes of layers, losses and optimizers. A traced step holds them as constants."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from virtualflow import runtime
from virtualflow.compat.keras_losses import output_losses
from virtualflow.compat.keras_models import STOP_FLAGS, all_layers, holding
from virtualflow.errors import FatalError
from virtualflow.keras.state import optimizers_of
from virtualflow.step.compiled import CompiledStep
from virtualflow.step.graphs import outline

_SETTINGS = bool, int, float, str, np.generic, keras.optimizers.schedules.LearningRateSchedule


def _settings(model: keras.Model) -> Iterator[tuple[Any, str, Any]]:
    optimizers = [getattr(each, "inner_optimizer", each) for each in optimizers_of(model)]
    losses = [output.loss for output in output_losses(model)]
    for owner in (*all_layers(model), *optimizers, *losses, *model.weights):
        for name, value in vars(owner).items():
            if isinstance(value, _SETTINGS) and name not in STOP_FLAGS.values():
                yield owner, name, value


class TracedSettings:
    def __init__(self, model: keras.Model, trace: Callable[[], CompiledStep]) -> None:
        self._trace = trace
        self._values = list(_settings(model))
        self._call = runtime.current().calls

    def check(self, is_first_update: bool) -> None:
        """Tells of each setting that has changed since the trace, once, if a new trace would differ for it."""
        changed = [entry for entry in self._values if _differs(vars(entry[0]).get(entry[1]), entry[2])]
        if not changed:
            return
        told = set(map(id, changed))
        self._values = [entry for entry in self._values if id(entry) not in told]
        with contextlib.ExitStack() as stack:
            for owner, name, value in changed:
                stack.enter_context(holding(owner, name, value))
            before = outline(self._trace().graphs)
        if before == outline(self._trace().graphs):
            return
        names = ", ".join(f"{owner.name}.{name.lstrip('_')}" for owner, name, _ in changed[:4])
        cure = "Set it before the call, and compile. Keep a number that changes in a keras.Variable."
        # Keras traces after the first callbacks, so it would have seen this change. Later ones it ignores too.
        if is_first_update and self._call == runtime.current().calls:
            raise FatalError(f"A callback changed {names}, but the step is traced before callbacks run. {cure}")
        runtime.current().warn(
            "SettingIgnored", f"{names} has changed, but the traced step keeps the old value. {cure}"
        )


def _differs(new: Any, old: Any) -> bool:
    return new is not old and not (isinstance(new, _SETTINGS) and bool(new == old))
