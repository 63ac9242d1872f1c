"""Noticing changes to plain attributes of layers, losses and optimizers, which a traced step holds as constants."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from virtualflow.backends.tensorflow.internals.keras_losses import output_losses
from virtualflow.backends.tensorflow.internals.keras_models import STOP_FLAGS, all_layers, holding
from virtualflow.backends.tensorflow.keras.variables import optimizers_of
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.functions.graphs import outline
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import is_attachment

_SETTINGS = bool, int, float, str, np.generic, keras.optimizers.schedules.LearningRateSchedule
_NO_SETTINGS = {"built", *STOP_FLAGS.values()}


def setting_owners(model: keras.Model) -> list[Any]:
    """Returns the objects whose attributes a step may read. Those that `compile` replaces come last."""
    optimizers = [getattr(each, "inner_optimizer", each) for each in optimizers_of(model)]
    return [*all_layers(model), *model.weights, *optimizers, *(output.loss for output in output_losses(model))]


def settings_of(owner: Any) -> dict[str, Any]:
    found = ((name, value) for name, value in vars(owner).items() if isinstance(value, _SETTINGS))
    return {name: value for name, value in found if name not in _NO_SETTINGS and not is_attachment(name)}


class TracedSettings:
    """The settings as they were when a step was traced. `trace` traces that step again."""

    def __init__(self, model: keras.Model, trace: Callable[[], CompiledStep], trains: bool) -> None:
        self._trains = trains
        self._trace = trace
        self._values = [(owner, *item) for owner in setting_owners(model) for item in settings_of(owner).items()]
        self._call = runtime.current().calls

    def check(self, is_first_use: bool) -> None:
        """Reports each setting that has changed since the trace, once, if a new trace would differ because of it."""
        changed = [entry for entry in self._values if _differs(vars(entry[0]).get(entry[1]), entry[2])]
        if not changed:
            return
        told = set(map(id, changed))
        self._values = [entry for entry in self._values if id(entry) not in told]
        if not self._would_differ(changed):
            return
        names = ", ".join(f"{owner.name}.{name.lstrip('_')}" for owner, name, _ in changed[:4])
        cure = "Compile the model after the change. Keep a number that changes often in a keras.Variable."
        # Keras traces a step when it first needs it, so it would have seen this change. Later ones it ignores too.
        if is_first_use and self._call == runtime.current().calls:
            raise FatalError(f"A callback changed {names}, but the step is traced before callbacks run. {cure}")
        runtime.current().warn(
            "SettingIgnored", f"{names} has changed. As in model.fit, the traced step keeps the old value. {cure}"
        )

    def _would_differ(self, changed: list[tuple[Any, str, Any]]) -> bool:
        # An optimizer refuses a weight that it was not built for, so such a step could not even be traced.
        if self._trains and any(isinstance(owner, keras.Variable) and owner.trainable for owner, *_ in changed):
            return True
        with contextlib.ExitStack() as stack:
            for owner, name, value in changed:
                stack.enter_context(holding(owner, name, value))
            before = outline(self._trace().graphs)
        return before != outline(self._trace().graphs)


def _differs(new: Any, old: Any) -> bool:
    return new is not old and not (isinstance(new, _SETTINGS) and bool(new == old))
