"""Giving each Keras call random numbers of its own, whatever the script has drawn before."""

import functools
import random
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import keras

from virtualflow.backends.tensorflow.internals.keras_models import all_layers
from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.backends.tensorflow.keras.tracing.compilation import refuse_unsplittable
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.script_state import own_randomness

P = ParamSpec("P")
T = TypeVar("T")


class _GlobalSeeds:
    """Keras's global seed generator, as a part of the training state."""

    def save(self) -> Tree:
        return global_seeds().numpy()

    def load(self, saved: Tree) -> None:
        global_seeds().assign(saved)


def with_own_randomness(call: Callable[Concatenate[keras.Model, P], T]) -> Callable[Concatenate[keras.Model, P], T]:
    """Wraps a public function so that it checks its model, and runs within the core's `own_randomness`."""

    @functools.wraps(call)
    def wrapper(model: keras.Model, *arguments: P.args, **options: P.kwargs) -> T:
        runtime.current()  # A missing vf.init() is the first thing to report.
        refuse_unsplittable(model, call.__name__)
        unbuilt = not all(layer.built for layer in all_layers(model))
        python = random.getstate()
        with own_randomness({"keras": _GlobalSeeds()}):
            global_seeds()  # Keras makes this generator on first use, with a seed that it draws from `random`.
            if unbuilt:
                random.setstate(python)  # Layers draw their initializers' seeds from it as they are built.
            result = call(model, *arguments, **options)
        if unbuilt:
            random.random()  # This draw makes sure that the next model gets other seeds.
        return result

    return wrapper
