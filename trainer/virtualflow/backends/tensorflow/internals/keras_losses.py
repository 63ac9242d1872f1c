"""The losses that a model was compiled with, and how Keras reduces them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses.loss import apply_mask

from virtualflow.backends.tensorflow.internals.patching import replaced


def compiled_loss(model: keras.Model) -> Any:
    """Returns the object that takes `(y, y_pred, weights)` and adds up the outputs' losses, or None.

    Its `metrics` track each output's loss, if there are several.
    """
    return model._compile_loss


def output_losses(model: keras.Model) -> Sequence[Any]:
    """Returns an entry with `loss` and `loss_weights` for each output, or none before the loss is first called."""
    return (model._compile_loss and model._compile_loss._flat_losses) or ()


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: bool) -> tf.Tensor:
    """Calls `model.compute_loss` as Keras's steps do, which pass `training` only to an override that takes it."""
    return model._compute_loss(x, y, y_pred, weights, training)


def masked_weights(weights: Any, mask: tf.Tensor | None, dtype: tf.DType, reduction: str) -> tf.Tensor:
    """Returns the weight that a loss gives each value. Under `mean_with_sample_weight` it divides by their sum."""
    return apply_mask(weights, mask, dtype, reduction)


def wrapped_function(loss_or_metric: Any) -> Any:
    """Returns the function that Keras has wrapped in a loss or a metric, or None."""
    return getattr(loss_or_metric, "fn", getattr(loss_or_metric, "_fn", None))


def unreduced_values_observed(loss: keras.Loss, observe: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Passes on what `loss.call` returns. Assumes that calling the loss runs that once, then masks and reduces it."""
    call = loss.call

    def observed(*arguments: Any) -> Any:
        values = call(*arguments)
        observe(values)
        return values

    return replaced(loss, "call", observed)


@contextmanager
def output_losses_wrapped(model: keras.Model, wrapper: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Makes `wrapper(loss, y_true, y_pred, weights)` the value of each output's loss, before `loss_weights` apply.

    Assumes that the compiled loss finds its outputs in `build`, at its first call, and looks them up at every call.
    """
    compiled = model._compile_loss

    def wrap() -> None:
        outputs = [output._replace(loss=partial(wrapper, output.loss)) for output in compiled._flat_losses]
        stack.enter_context(replaced(compiled, "_flat_losses", outputs))

    def build_and_wrap(*arguments: Any) -> None:
        type(compiled).build(compiled, *arguments)
        wrap()

    with ExitStack() as stack:
        if compiled is not None and compiled.built:
            wrap()
        elif compiled is not None:
            stack.enter_context(replaced(compiled, "build", build_and_wrap))
        yield
