"""The public function `vf.train`, which trains with a step function that the script has written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from virtualflow.backends.tensorflow.keras.fit import fit
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attach, attached

Step = Callable[[Any], Mapping[str, Any] | None]


class Loop(keras.Model):
    """Presents a step function and its state as a model."""

    def __init__(self, step: Step, state: Sequence[Any]) -> None:
        super().__init__()
        self.step = step
        self.state = list(state)
        self.built = True
        optimizers = [item for item in state if isinstance(item, keras.Optimizer)]
        self.compile(optimizer=optimizers[0] if optimizers else None, auto_scale_loss=False)
        attach(self, "exported_model", self._exported_model)

    def _exported_model(self) -> keras.Model:
        """Returns the model whose weights `virtualflow export` writes."""
        return next((item for item in self.state if isinstance(item, keras.Model)), self)

    def train_step(self, data: Any) -> Any:
        return self.step(data)


def train(step: Step, x: Any, y: Any = None, *, state: Sequence[Any], **options: Any) -> keras.callbacks.History:
    """Calls `step(batch)` on each virtual node's part of each batch. The other arguments are those of `vf.fit`.

    `step` changes weights through its optimizers, and may return a dict of logs. `state` lists the models,
    layers, optimizers, metrics and Keras variables that it uses.
    """
    kinds = keras.Layer, keras.Optimizer, keras.Metric, keras.Variable, keras.random.SeedGenerator
    if not state or not all(isinstance(item, kinds) for item in state):
        raise FatalError("state must list the step's Keras models, layers, optimizers, metrics and variables.")
    if options.get("validation_data") is not None or options.get("validation_split"):
        raise FatalError("vf.train has no validation. Call vf.evaluate between calls or in a callback.")
    # Calls with the same step and state share a model, so that they trace once and a job keeps only the last's state.
    loop = getattr(attached(state[0], "loop"), "__self__", None)
    if loop is None or loop.step != step or list(map(id, loop.state)) != list(map(id, state)):
        loop = Loop(step, state)
        attach(state[0], "loop", loop.train_step)  # A bound method, because Keras would save an attached model.
    return fit(loop, x, y, **options)
