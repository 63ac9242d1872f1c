"""The pieces of a Keras call's state that `virtualflow check` compares, and their names."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.backends.tensorflow.keras.variables import optimizers_of
from virtualflow.core import runtime
from virtualflow.core.state.global_generators import GlobalGenerators
from virtualflow.core.state.observation import hashes_of, state_of


def observe(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, str | None]:
    """Returns a hash of each piece of the state of the model, the callbacks, tracked objects and generators."""
    return hashes_of(_named_state(model, callbacks), model)


def _named_state(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[tuple[str, Any]]:
    histories = [callback for callback in callbacks if type(callback) is keras.callbacks.History]
    for callback in (callback for callback in callbacks if callback not in histories):
        yield from state_of(callback)
    yield from ((f"vf.track({type(value).__name__})", value) for value in runtime.current().tracked)
    generators = GlobalGenerators().save()
    yield from {
        "random": generators["python"],
        "np.random": generators["numpy"],
        "keras.random": global_seeds(),
    }.items()
    yield from ((f"the weight {weight.path}", weight) for weight in model.variables)
    yield from ((f"the optimizer's {slot.path}", slot) for each in optimizers_of(model) for slot in each.variables)
    yield from (("the History", history.history) for history in histories)
