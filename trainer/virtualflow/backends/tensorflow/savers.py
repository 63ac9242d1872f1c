"""How the core saves TensorFlow's and Keras's objects when a script keeps them in its own state."""

from collections.abc import Container
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_callbacks import PER_WORKER_ATTRIBUTES
from virtualflow.backends.tensorflow.internals.keras_variables import is_seed
from virtualflow.core.codec import Tree
from virtualflow.core.state import savers
from virtualflow.core.state.savers import CannotRestore, Saver


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy())


def _variables_of(value: Any) -> list[Any]:
    if isinstance(value, tf.random.Generator):
        return [value.state]
    return list(value.variables) if isinstance(value, keras.Layer | keras.Optimizer | keras.Metric | tf.Module) else []


class _Variable(Saver):
    types = keras.Variable, tf.Variable
    kind = "variable"

    def save(self, value: Any, trained: Container[int]) -> Tree:
        return None if id(value) in trained else _array(value)

    def restore(self, contents: Tree, old: Any) -> Any:
        if not hasattr(old, "assign"):
            return tf.Variable(contents)
        old.assign(contents)
        return old

    def hashed(self, value: Any, variables: bool) -> Any:
        return [_array(value)] if variables else "variable"

    def searched(self, value: Any) -> list[Any] | None:
        return [] if isinstance(value, keras.Variable) else None

    def is_generator(self, value: Any) -> bool:
        return isinstance(value, keras.Variable) and is_seed(value)


class _Tensor(Saver):
    types = (tf.Tensor,)
    kind = "tensor"
    restores_in_place = False

    def save(self, value: Any, trained: Container[int]) -> Tree:
        return _array(value)

    def restore(self, contents: Tree, old: Any) -> Any:
        return tf.constant(contents)

    def hashed(self, value: Any, variables: bool) -> Any:
        return [_array(value)]

    def searched(self, value: Any) -> list[Any]:
        return []


class _SeedGenerator(Saver):
    types = (keras.random.SeedGenerator,)
    kind = "seeds"

    def save(self, value: Any, trained: Container[int]) -> Tree:
        return _array(value.state)

    def restore(self, contents: Tree, old: Any) -> Any:
        old = old or keras.random.SeedGenerator(0)
        old.state.assign(contents)
        return old

    def hashed(self, value: Any, variables: bool) -> Any:
        return [value.state]


class _Module(Saver):
    """Saves an object whose whole state is its variables. They are restored into an object that has as many."""

    types: tuple[type, ...] = tf.Module, tf.random.Generator
    kind = "variables"

    def save(self, value: Any, trained: Container[int]) -> Tree:
        arrays = [None if id(variable) in trained else _array(variable) for variable in _variables_of(value)]
        return arrays if any(array is not None for array in arrays) else None

    def restore(self, contents: Tree, old: Any) -> Any:
        if len(variables := _variables_of(old)) != len(contents):
            raise CannotRestore
        for variable, array in zip(variables, contents, strict=True):
            if array is not None:
                variable.assign(array)
        return old

    def prerequisite(self, value: Any) -> str:
        return f"{type(value).__name__} of {len(_variables_of(value))} variables"


class _KerasObject(_Module):
    types = keras.Layer, keras.Optimizer, keras.Metric

    def hashed(self, value: Any, variables: bool) -> Any:
        return [type(value).__name__, *value.variables]

    def searched(self, value: Any) -> list[Any] | None:
        return list(filter(is_seed, value.variables)) if isinstance(value, keras.Layer) else None


class _PyDataset(Saver):
    """Leaves a dataset alone, because its state is saved with the data position."""

    types = (keras.utils.PyDataset,)


class _Graph(Saver):
    """Keeps the search for random generators out of a graph, which is large and holds none."""

    types = (tf.Graph,)

    def searched(self, value: Any) -> list[Any]:
        return []


def register() -> None:
    savers.register(
        [_Variable(), _Tensor(), _SeedGenerator(), _KerasObject(), _Module(), _PyDataset(), _Graph()],
        callbacks={keras.callbacks.Callback: PER_WORKER_ATTRIBUTES},
        packages=["tensorflow"],
    )
