"""Makes traced sums of three or more tensors repeatable, which TensorFlow's own determinism does not.

Its `AddN` kernel starts with whichever input's memory it can reuse, and that depends on which other operations have
finished. A tape makes an `AddN` for a tensor that has several uses, and the graph optimiser makes one of `a + b + c`.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from virtualflow.backends.tensorflow.internals.patching import method_wrapped, replaced

_ALREADY_REWRITTEN = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"
_add_n = gen_math_ops.add_n
_patches = ExitStack()


def fix_order_of_sums(on: bool) -> None:
    """Has every later trace add two tensors at a time, from left to right.

    Assumes that gradients and `tf.add_n` look the operation up by name, and that the optimiser passes over an addition
    that bears its own mark.
    """
    _patches.close()
    if on:
        _patches.enter_context(replaced(gen_math_ops, "add_n", _add_in_pairs))
        _patches.enter_context(method_wrapped(tf.Graph, "_create_op_internal", _create_marked))


def _add_in_pairs(inputs: Sequence[Any], name: str | None = None) -> tf.Tensor:
    if tf.executing_eagerly() or len(inputs) < 3:
        return _add_n(inputs, name)
    return functools.reduce(lambda left, right: _add_n([left, right], name), inputs)


def _create_marked(create: Callable[..., tf.Operation], kind: str, /, *arguments: Any, **options: Any) -> tf.Operation:
    operation = create(kind, *arguments, **options)
    if kind in ("Add", "AddV2", "AddN"):
        operation._set_attr(_ALREADY_REWRITTEN, tf.compat.v1.AttrValue(b=True))
    return operation
