"""The inner steps of a Keras optimizer's `apply`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_variables import stored_value
from virtualflow.backends.tensorflow.internals.patching import replaced

GradientPairs = Sequence[tuple[Any, tf.Variable]]


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables that the optimizer was built for, in their order."""
    return list(optimizer._trainable_variables)


def slot_owners(optimizer: keras.Optimizer) -> Iterator[tuple[keras.Variable, keras.Variable | None]]:
    """Yields each of the optimizer's own variables, such as a momentum, with the weight that it belongs to, if any.

    Assumes that such a variable's name starts with its weight's path, since nothing else ties the two.
    """
    weights = {f"{weight.path.replace('/', '_')}_": weight for weight in optimized_variables(optimizer)}
    for slot in optimizer.variables:
        owners = [name for name in weights if slot.name.startswith(name) and weights[name].shape == slot.shape]
        yield slot, weights[max(owners, key=len)] if owners else None


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """Returns the schedule, function or variable of which `optimizer.learning_rate` is only the present value."""
    return optimizer._learning_rate


def without_replica_sum(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """Skips the sum over `tf.distribute`'s replicas.

    With no strategy it adds nothing, but passes all gradients through one operation, and so through one device.
    """
    return replaced(optimizer, "_all_reduce_sum_gradients", list)


def update_steps_wrapped(
    optimizer: keras.Optimizer, wrapper: Callable[[Callable[[GradientPairs], None], GradientPairs], None]
) -> AbstractContextManager[None]:
    """Runs `wrapper(update, pairs)` in place of `update(pairs)`, which calls `update_step` for each pair.

    Assumes that clipping, weight decay and the count of iterations happen elsewhere, so the pairs may be split up.
    """
    update = optimizer._distributed_tf_update_step

    def wrapped(strategy: Any, pairs: GradientPairs, learning_rate: Any) -> None:
        wrapper(lambda some: update(strategy, some, learning_rate), pairs)

    return replaced(optimizer, "_distributed_tf_update_step", wrapped)


def assign_sub_wrapped(optimizer: keras.Optimizer, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Runs `wrapper(assign_sub, variable, change)` in its place. Assumes that plain SGD's is a sparse `assign_sub`."""
    return replaced(optimizer, "assign_sub", partial(wrapper, optimizer.assign_sub))


@contextmanager
def writes_replaced(
    optimizer: keras.Optimizer, read: Callable[[tf.Variable], Any], write: Callable[[tf.Variable, Any], None]
) -> Iterator[None]:
    """Has the optimizer change variables through these two. Assumes that `update_step` uses its `assign` methods."""

    def assign(combine: Callable[[Any, Any], Any], variable: Any, value: Any) -> None:
        stored = stored_value(variable) if isinstance(variable, keras.Variable) else variable
        write(stored, combine(read(stored), value))

    with (
        replaced(optimizer, "assign", partial(assign, lambda old, new: new)),
        replaced(optimizer, "assign_add", partial(assign, tf.add)),
        replaced(optimizer, "assign_sub", partial(assign, tf.subtract)),
    ):
        yield


@contextmanager
def updates_offered(take: Callable[[keras.Optimizer, GradientPairs], bool]) -> Iterator[None]:
    """For all optimizers and threads, `apply` does nothing if `take(optimizer, pairs)` is true.

    Assumes that `apply_gradients` calls `apply`.
    """

    def offering(apply: Callable[..., None]) -> Callable[..., None]:
        def offer(self: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
            variables = self._trainable_variables if trainable_variables is None else trainable_variables
            if len(grads) != len(variables) or not take(self, list(zip(grads, variables, strict=True))):
                apply(self, grads, trainable_variables)

        return offer

    kinds = [kind for kind in keras.Optimizer.__mro__ if "apply" in vars(kind)]
    for kind in kinds:
        kinds += kind.__subclasses__()
    originals = {kind: vars(kind)["apply"] for kind in kinds if "apply" in vars(kind)}
    try:
        for kind, apply in originals.items():
            kind.apply = offering(apply)
        yield
    finally:
        for kind, apply in originals.items():
            kind.apply = apply
