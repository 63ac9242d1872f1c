"""Tracing users' code so that all that it draws, with Keras or with `tf.random`, is a function of one key."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_variables import current_scope, global_seeds, is_seed, stored_value
from virtualflow.backends.tensorflow.internals.tf_graphs import loop_counters
from virtualflow.backends.tensorflow.internals.tf_random import random_operations_offered
from virtualflow.backends.tensorflow.step.node.stateless_draws import STATELESS
from virtualflow.core.errors import FatalError

_MODULUS = 2**31 - 1
_STRIDE = 1_583_458_089
"""A primitive root of the modulus. Its multiples keep operations and loop iterations far from Keras's small counts."""


class SeededScope(keras.StatelessScope):
    """A scope in which every random draw follows from `key`. The `known` generators are part of the training state.

    Generators or operations with equal seeds draw alike, as usual. Scripts flip an image and its mask that way.
    """

    def __init__(self, key: tf.Tensor, known: Iterable[keras.Variable] = ()) -> None:
        super().__init__(collect_losses=True)
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()
        self._known = {id(variable) for variable in known}
        self._draws: dict[int, int] = {}
        self._places: dict[int | None, int] = {}
        """This maps each seed to the place of its first generator, in the order in which generators have drawn."""
        self.unseeded = 0
        """The count of operations so far that have no seed of their own."""
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        self._patches.enter_context(random_operations_offered(_draw_in_scope))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._patches:
            super().__exit__(*error)

    def get_current_value(self, variable: keras.Variable) -> Any:
        stored = stored_value(variable)
        if not is_seed(variable):
            return self._read(variable)
        draws = self._draws.setdefault(id(variable), 0)
        own = stored[0] if id(variable) in self._known else self._place_of(variable)
        return tf.cast(self._seed(own, draws, self._loop_counters() or []), stored.dtype)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if not is_seed(variable):
            return self._write(variable, value)
        if self._loop_counters() is None:
            raise FatalError(
                f"{variable.path} draws random numbers in a tf.function that branches on a tensor, and would get the "
                "same ones each time. Draw them outside it, or write the branch with tf.cond."
            )
        self._draws[id(variable)] = self._draws.get(id(variable), 0) + 1

    def draw(self, kind: str, op_seed: int | None, arguments: dict[str, Any]) -> Any:
        """Draws in place of one of `tf.random`'s operations. Returns None where it cannot, as in an initializer."""
        if tf.executing_eagerly() or (counters := self._loop_counters()) is None:
            return None
        self.unseeded += op_seed is None
        own, family = (self.unseeded, 2) if op_seed is None else (op_seed, 1)
        seed = self._seed(own * _STRIDE % _MODULUS, family * _STRIDE % _MODULUS, counters)
        return STATELESS[kind](seed=tf.cast(seed, tf.int32), **arguments)

    def _loop_counters(self) -> list[tf.Tensor] | None:
        return loop_counters(tf.compat.v1.get_default_graph(), self._graph)

    def _seed(self, own: Any, draws: Any, counters: list[tf.Tensor]) -> tf.Tensor:
        for counter in counters:
            draws = (draws + tf.cast(counter, tf.int64) + 1) * _STRIDE % _MODULUS * _STRIDE % _MODULUS
        return (self._key + tf.stack([tf.cast(own, tf.int64), draws])) % _MODULUS

    def _place_of(self, variable: keras.Variable) -> int:
        with tf.init_scope():
            seed = None if variable is global_seeds() else int(stored_value(variable).numpy()[0])
        return self._places.setdefault(seed, list(self._draws).index(id(variable)))

    def _read(self, variable: keras.Variable) -> Any:
        return stored_value(variable)

    def _write(self, variable: keras.Variable, value: tf.Tensor) -> None:
        raise FatalError(f"{variable.path} is changed while data is read. Change it in the model or in a callback.")


def _draw_in_scope(kind: str, op_seed: int | None, arguments: dict[str, Any]) -> Any:
    scope = current_scope()
    return scope.draw(kind, op_seed, arguments) if isinstance(scope, SeededScope) else None
