"""A model's layers, spread over a worker's devices.

A virtual node is still one traced function, which TensorFlow cuts where the device changes. Several nodes run at once,
each in the stage that it has reached, and that is the pipeline.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_models import call_wrapped, copy_mask
from virtualflow.backends.tensorflow.step.placement import place_beside_inputs


class Stages:
    """The layers and the device of each stage. With no layers it stands for a model that is not cut."""

    def __init__(self, layers: Sequence[Sequence[keras.Layer]] = (), devices: Sequence[str] = ()) -> None:
        self.layers = layers
        used = min(len(layers), len(devices))
        self.devices = [devices[stage * used // len(layers)] for stage in range(len(layers))]
        # A weight that two stages share lives with the first.
        stages = reversed(list(enumerate(layers)))
        self._homes = {id(weight): stage for stage, own in stages for layer in own for weight in layer.weights}

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def sizes(self) -> list[int]:
        return [len(own) for own in self.layers]

    def home(self, variable: keras.Variable) -> int:
        """Returns the stage whose device holds the variable."""
        return self._homes.get(id(variable), 0)

    def on(self, stage: int) -> AbstractContextManager[Any]:
        return tf.device(self.devices[stage]) if self.layers else nullcontext()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Surrounds a whole trace, and places each layer's operations on the device of its stage."""
        with ExitStack() as stack:
            for stage, own in enumerate(self.layers):
                for layer in own:
                    stack.enter_context(call_wrapped(layer, partial(self._call, stage)))
            yield
        if self.layers:
            place_beside_inputs(tf.compat.v1.get_default_graph())

    def _call(self, stage: int, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        copies: dict[int, tf.Tensor] = {}

        def brought(value: Any) -> Any:
            """Copies an input to the stage's device, where the layer's backward pass then finds it too."""
            if not (isinstance(value, tf.Tensor) and value.dtype.is_floating):
                return value
            if id(value) not in copies:
                copies[id(value)] = tf.identity(value)
                copy_mask(value, copies[id(value)])
            return copies[id(value)]

        with self.on(stage):
            arguments, options = tf.nest.map_structure(brought, (arguments, options))
            return call(*arguments, **options)


UNCUT = Stages()
