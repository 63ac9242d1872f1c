"""How Keras's variables hold their values, and the stateless scope through which it reads and writes them."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import set_global_attribute
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.random.seed_generator import global_seed_generator

_SEED_NAME = "seed_generator_state"


def current_scope() -> keras.StatelessScope | None:
    """Returns this thread's innermost stateless scope.

    Assumes that Keras reads a variable through its `get_current_value`, and writes one through its `add_update`.
    """
    return get_stateless_scope()


def stored_value(variable: keras.Variable) -> tf.Variable:
    """Returns the TensorFlow variable itself, whereas `variable.value` would ask the current scope.

    Assumes that a variable that was made in a scope has none until the outermost scope ends, and makes it now.
    """
    if variable._value is None:
        with _outside_any_scope(), tf.init_scope(), keras.StatelessScope(initialize_variables=True):
            pass
    return variable._value


@contextmanager
def _outside_any_scope() -> Iterator[None]:
    scope = get_stateless_scope()
    set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        set_global_attribute("stateless_scope", scope)


def standing_for(variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    """Prepares `value` for a scope to give as the variable's. A tape finds a Keras variable by `value.handle`."""
    value.handle = variable.handle
    return value


def is_seed(variable: keras.Variable) -> bool:
    """Returns whether it is a `SeedGenerator`'s state: a seed and a counter, which each draw reads and writes once."""
    return bool(variable.name == _SEED_NAME)


def stores_seed(variable: tf.Variable) -> bool:
    """Returns whether it is the `stored_value` of a seed state. Assumes that it is named after the Keras variable."""
    return _SEED_NAME in variable.name


def global_seeds() -> keras.Variable:
    """Returns the state that unseeded draws share. Keras makes it at its first use, which must not be in a trace."""
    return global_seed_generator().state


def replace_storage(variable: keras.Variable, value: tf.Tensor) -> None:
    """Gives a variable a new TensorFlow variable, on the current device.

    Assumes that an optimizer knows a variable only by its `_unique_id`, which the new one takes over.
    """
    old = variable.value
    variable._initialize(value)
    variable.value._unique_id = old._unique_id
