"""Makes a gradient tape in a virtual node's trace give the gradient of the target's value on the whole batch.

The backward pass is not followed operation by operation. It starts from the upstream gradient that the target's `Kind`
calls for, and its results are marked with the kinds that they then have.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_tapes import tape_methods_wrapped
from virtualflow.backends.tensorflow.step.sharding.kinds import (
    Averaged,
    Kind,
    Opaque,
    Partial,
    Ratio,
    Replicated,
    Sharded,
    Sizes,
    Summed,
)
from virtualflow.backends.tensorflow.step.sharding.partitioner import FIXED, FROM_SHAPES, WHOLE, Partitioner


@contextmanager
def followed(partitioner: Partitioner) -> Iterator[None]:
    """Has the partitioner follow what is traced inside this block, with the gradients that tapes take there."""
    unfollowed = partial(_unfollowed, partitioner)
    methods = {"gradient": partial(_gradient, partitioner), "jacobian": unfollowed, "batch_jacobian": unfollowed}
    with partitioner.following(), tape_methods_wrapped(partitioner.graph, **(methods if partitioner.divided else {})):
        yield


def _unfollowed(partitioner: Partitioner, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with partitioner.paused():
        return method(*arguments, **options)


def _gradient(
    partitioner: Partitioner,
    gradient: Callable[..., Any],
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *more: Any,
    **named: Any,
) -> Any:
    """Replaces `GradientTape.gradient`, and gives the gradient of the target's value on the whole batch."""
    if partitioner.is_paused:
        return gradient(target, sources, output_gradients, *more, **named)
    with partitioner.paused():
        targets = list(map(tf.convert_to_tensor, tf.nest.flatten(target)))
        of_sources = list(map(partitioner.kind, tf.nest.flatten(sources)))
        of_weights = partitioner.kind(targets[0])
        if (
            len(targets) == 1
            and isinstance(of_weights, Averaged | Ratio)
            and output_gradients is None
            and all(kind is FIXED for kind in of_sources)
            and not partitioner.collectives.have_gradients
        ):  # The nodes' gradients combine as their targets do.
            of_weights = replace(of_weights, numerator=None) if isinstance(of_weights, Ratio) else Averaged()
        else:
            given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
            of_weights = Summed()
            output_gradients = tf.nest.pack_sequence_as(
                target, list(map(partial(_upstream, partitioner), targets, given))
            )
        found = tf.nest.flatten(gradient(target, sources, output_gradients, *more, **named))
        kinds = [of_weights if kind in (FIXED, FROM_SHAPES) else kind for kind in of_sources]
        usable = [isinstance(kind, Replicated | Sharded) for kind in of_sources]
        return tf.nest.pack_sequence_as(
            sources, list(map(partial(_marked_gradient, partitioner), found, kinds, usable))
        )


def _upstream(partitioner: Partitioner, target: tf.Tensor, given: Any) -> tf.Tensor | None:
    """Returns the upstream gradient from which a node's backward pass starts."""
    kind, upstream = partitioner.kind(target), None if given is None else tf.convert_to_tensor(given)
    if isinstance(kind, Opaque) or (upstream is not None and partitioner.kind(upstream) not in (FIXED, kind)):
        return partitioner.unavailable(tf.ones_like(target))
    if isinstance(kind, Sharded | Summed | Sizes) or kind is WHOLE:
        return upstream
    upstream = tf.ones_like(target) if upstream is None else upstream
    if isinstance(kind, Ratio):
        return upstream * tf.cast(tf.math.divide_no_nan(kind.weight, partitioner.total(kind.count)), target.dtype)
    return partitioner.collectives.by_share(upstream)


def _marked_gradient(partitioner: Partitioner, gradient: Any, kind: Kind, is_usable: bool) -> Any:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices) and isinstance(kind, Partial) and is_usable:
        values = partitioner.mark(tf.identity(gradient.values), kind)
        return tf.IndexedSlices(
            values, partitioner.mark(tf.identity(gradient.indices), Opaque.COMPONENT), gradient.dense_shape
        )
    return partitioner.mark(tf.identity(tf.convert_to_tensor(gradient)), kind if is_usable else Opaque.UNKNOWN)
