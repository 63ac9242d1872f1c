"""What callbacks change in a model besides its variables: its settings, such as `trainable`, and how it is compiled.

A newcomer has not run those callbacks, so it repeats the changes from their description.
"""

from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

import keras
import numpy as np

from virtualflow.backends.tensorflow.internals.keras_metrics import loss_tracker
from virtualflow.backends.tensorflow.internals.keras_models import compile_arguments, set_setting
from virtualflow.backends.tensorflow.keras.tracing.objective import overrides
from virtualflow.backends.tensorflow.keras.tracing.traced_settings import setting_owners, settings_of
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.own_code import is_own_function
from virtualflow.core.state.flat_values import is_own_class
from virtualflow.core.state.outside_variables import variables_used_by

_PLAIN = bool, int, float, str, np.generic
_MOST_ITEMS = 100
"""A longer list holds data, and is not searched for losses and metrics."""
_CURE = "End the fit there, compile, and call vf.fit again."

Changes = list[tuple[str, Any, list[int]]]
"""Each entry has an attribute's name, its new value, and the places among the `setting_owners` that have it."""


class ChangedSettings:
    """Finds the plain attributes of a model's layers, weights, optimizers and losses that have changed in a call."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._first: dict[int, tuple[Any, dict[str, Any]]] = {}
        """Each owner with the settings that it had when it was first seen, by the owner's id."""
        self.note_new_owners()

    def note_new_owners(self) -> None:
        for owner in setting_owners(self._model):
            self._first.setdefault(id(owner), (owner, settings_of(owner)))

    def save(self) -> Changes:
        places: dict[tuple[str, Any], list[int]] = {}
        for place, owner in enumerate(setting_owners(self._model)):
            _, first = self._first.get(id(owner), (owner, {}))
            for name, value in settings_of(owner).items():
                if isinstance(value, _PLAIN) and name in first and value is not first[name] and value != first[name]:
                    places.setdefault((name, value), []).append(place)
        return [(name, value, each) for (name, value), each in places.items()]

    def load(self, changes: Changes) -> None:
        owners = dict(enumerate(setting_owners(self._model)))
        for name, _, places in self.save():
            for owner in map(owners.__getitem__, places):
                set_setting(owner, name, self._first[id(owner)][1][name])
        for name, value, places in changes:
            for place in owners.keys() & places:
                set_setting(owners[place], name, value)


class ModelChanges:
    """The part of a `fit`'s state that says how callbacks have changed the model.

    It must be loaded first, since it decides which variables the other parts have. `retrace` is called whenever the
    model has been compiled again.
    """

    def __init__(self, model: keras.Model, callbacks: Iterable[object], retrace: Callable[[], None]) -> None:
        self._model = model
        self._retrace = retrace
        self._settings = ChangedSettings(model)
        self._first_arguments = compile_arguments(model)
        self._known = _known_objects(self._first_arguments, callbacks)
        self._own_classes = {
            kind.__name__: kind
            for kind in (value if isinstance(value, type) else type(value) for value in self._known.values())
            if is_own_class(kind)
        }
        self._compiles: list[Tree] = []
        model.make_train_function()  # Keras does this too, so that only a callback's forced call replaces it.
        self._compiled = loss_tracker(model), model.train_function

    def follow(self) -> None:
        """Traces again if the last hook has compiled the model. As in Keras, changed settings take effect only then."""
        model = self._model
        if loss_tracker(model) is not self._compiled[0]:
            self._compiles.append({"arguments": self._describe_arguments(), "settings": self._settings.save()})
        elif model.train_function is not self._compiled[1]:
            self._compiles.append({"arguments": None, "settings": self._settings.save()})
        else:
            return
        self._trace()

    def save(self) -> Tree:
        return {"compiles": list(self._compiles), "settings": self._settings.save()}

    def load(self, saved: Tree) -> None:
        if saved["compiles"] != self._compiles:
            if self._compiles:
                self._settings.load([])
                self._model.compile(**self._first_arguments)
            self._compiles = list(saved["compiles"])
            for each in self._compiles:
                if each["arguments"]:
                    self._model.compile(**self._rebuilt(each["arguments"]))
                self._settings.load(each["settings"])
            self._trace()
        self._settings.load(saved["settings"])

    def _trace(self) -> None:
        self._retrace()
        self._settings.note_new_owners()
        self._model.make_train_function()
        self._compiled = loss_tracker(self._model), self._model.train_function

    def _describe_arguments(self) -> Tree:
        if overrides(self._model, "compile"):
            raise FatalError(f"A callback compiled the model again, and its class overrides compile(). {_CURE}")
        names = {id(value): name for name, value in self._known.items()}

        def describe(value: Any) -> Tree:
            if isinstance(value, dict):
                return {key: describe(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(describe, value))
            if value is None or isinstance(value, _PLAIN):
                return value
            return names.get(id(value)), None if id(value) in names else keras.saving.serialize_keras_object(value)

        try:
            self._rebuilt(described := describe(compile_arguments(self._model)))
        except Exception as error:  # The script's own classes may raise anything.
            raise FatalError(
                "A callback compiled the model again, with something that a worker that joins later could not make: "
                f"{str(error)[:300]} Make it before the fit and keep it in an attribute of the callback, or register "
                f"it with keras.saving.register_keras_serializable. Or else: {_CURE}"
            ) from error
        return described

    def _rebuilt(self, described: Tree) -> Any:
        """Makes arguments from their description, in which a tuple holds a known object's name or else a config."""
        if isinstance(described, dict):
            return {key: self._rebuilt(item) for key, item in described.items()}
        if isinstance(described, list):
            return list(map(self._rebuilt, described))
        if not isinstance(described, tuple):
            return described
        name, config = described
        if name:
            return self._known[name]
        return keras.saving.deserialize_keras_object(config, self._own_classes)


def _known_objects(arguments: Mapping[str, Any], callbacks: Iterable[object]) -> dict[str, Any]:
    """Returns the objects that every worker has and a callback might compile with, under names that all share."""
    known = {f"argument {place}": value for place, value in enumerate(keras.tree.flatten(arguments))}
    waiting: list[tuple[str, Any]] = [(type(callback).__name__, callback) for callback in callbacks]
    seen: set[int] = set()
    for name, value in waiting:
        if id(value) not in seen:
            seen.add(id(value))
            waiting += [(f"{name}.{key}", item) for key, item in _held_by(value)]
            if isinstance(value, keras.Optimizer) or (callable(value) and not isinstance(value, keras.Layer)):
                known.setdefault(name, value)
    return known


def _held_by(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, keras.callbacks.Callback):
        methods = [item for kind in filter(is_own_class, type(value).__mro__) for item in vars(kind).items()]
        return [*vars(value).items(), *methods]
    if isinstance(value, FunctionType) and is_own_function(value):
        return variables_used_by(value)
    if isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        return value.items() if isinstance(value, dict) else enumerate(value)
    return ()
