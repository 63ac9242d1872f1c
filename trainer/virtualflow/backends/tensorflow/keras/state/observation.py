"""A call's state as `virtualflow check` compares it. It is read from the objects, and not from what would be sent."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.backends.tensorflow.keras.state.script_state import CallRandomness, tracked_objects
from virtualflow.backends.tensorflow.keras.variables import optimizers_of
from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.flat_values import attributes_of, has_state_dict
from virtualflow.core.state.outside_variables import outside_variables


def observe(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, str | None]:
    hashes: dict[str, str | None] = {}
    for name, value in _named_state(model, callbacks):
        while name in hashes:
            name += " (another)"
        # The weights come later, under their own names.
        hashes[name] = content_hash(value.state_dict() if has_state_dict(value) else value, skipped=model)
    return hashes


def _named_state(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[tuple[str, Any]]:
    histories = [callback for callback in callbacks if type(callback) is keras.callbacks.History]
    for callback in (callback for callback in callbacks if callback not in histories):
        kind = type(callback).__name__
        if has_state_dict(callback):
            yield f"{kind}.state_dict()", callback
            continue
        yield from ((f"{kind}.{name}", value) for name, value in sorted(attributes_of(callback).items()))
        outside = dict(outside_variables(callback))
        yield from ((f"the variable {name} that {kind} uses", value) for name, value in outside.items())
    yield from ((f"vf.track({type(value).__name__})", value) for value in tracked_objects())
    generators = CallRandomness().save()
    yield from {
        "random": generators["python"],
        "np.random": generators["numpy"],
        "keras.random": global_seeds(),
    }.items()
    yield from ((f"the weight {weight.path}", weight) for weight in model.variables)
    yield from ((f"the optimizer's {slot.path}", slot) for each in optimizers_of(model) for slot in each.variables)
    yield from (("the History", history.history) for history in histories)
