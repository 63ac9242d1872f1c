"""The rules that follow the number of rows through arithmetic on shapes."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import evaluate
from virtualflow.backends.tensorflow.step.sharding.kinds import (
    IN_ORDER,
    CrossesRows,
    Kind,
    Order,
    Replicated,
    Sharded,
    Sizes,
    are_replicated,
    axes,
    is_zero,
    rank,
    require,
    static,
)

_REARRANGING = {
    "Pack": slice(None),
    "ConcatV2": slice(-1),
    "Split": slice(1, 2),
    **dict.fromkeys(("StridedSlice", "Slice", "GatherV2", "Unpack", "SplitV", "ReverseV2"), slice(1)),
}
"""For each of these operations, the inputs whose entries it moves. Its other inputs say how."""
_RESHAPING = {"Identity", "StopGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "BroadcastTo"}


def shape_of(tensor: tf.Tensor, kind: Sharded) -> Sizes:
    return Sizes(np.arange(rank(tensor)) == kind.axis, kind.order)


def sharded_by(shape: Kind) -> Sharded:
    """Returns the kind of a tensor that is made to have a shape of this kind."""
    require(isinstance(shape, Sizes) and shape.of_rows.ndim == 1 and shape.of_rows.sum() == 1)
    assert isinstance(shape, Sizes)
    return Sharded(int(shape.of_rows.argmax()), shape.order)


def known_entries(vector: tf.Tensor) -> list[int | None]:
    """Returns a vector's entries, with None for each that is known only at run time."""
    with suppress(CrossesRows):
        return list(static(vector).ravel().tolist())
    if vector.op.type in ("Cast", "Identity") or (vector.op.type in ("Pack", "ConcatV2") and _joins_rows(vector.op)):
        parts = list(vector.op.inputs)[: -1 if vector.op.type == "ConcatV2" else None]
        return [entry for part in parts for entry in known_entries(part)]
    require(vector.shape.is_fully_defined())
    return [None] * int(vector.shape.num_elements())


def _joins_rows(op: tf.Operation) -> bool:
    return axes(op.get_attr("axis") if op.type == "Pack" else op.inputs[-1], rank(op.outputs[0])) == [0]


def follow_sizes(op: tf.Operation, kinds: Sequence[Kind]) -> list[Kind]:
    """Returns the outputs' kinds for an operation that takes `Sizes`, and otherwise only replicated values."""
    orders = {kind.order for kind in kinds if isinstance(kind, Sizes)}
    require(len(orders) == 1 and all(output.shape.is_fully_defined() for output in op.outputs))
    [order] = orders
    return [
        Sizes(np.asarray(marks, bool), order) if np.any(marks) else Replicated.FROM_SHAPES
        for marks in _marks_of_outputs(op, kinds, order)
    ]


def _marks(tensor: tf.Tensor, kind: Kind) -> np.ndarray:
    """Returns which entries of the tensor count rows."""
    require(tensor.shape.is_fully_defined())
    return kind.of_rows if isinstance(kind, Sizes) else np.zeros(tensor.shape, bool)


def _marks_of_outputs(op: tf.Operation, kinds: Sequence[Kind], order: Order) -> list[np.ndarray]:
    inputs, output = list(op.inputs), op.outputs[0]
    if op.type in _REARRANGING:
        moved = range(len(inputs))[_REARRANGING[op.type]]
        require(are_replicated(kind for index, kind in enumerate(kinds) if index not in moved))
        given = [
            _marks(tensor, kind).astype(tensor.dtype.as_numpy_dtype) if index in moved else static(tensor)
            for index, (tensor, kind) in enumerate(zip(inputs, kinds, strict=True))
        ]
        return evaluate(op, given)
    first = _marks(inputs[0], kinds[0])
    if op.type in _RESHAPING or (op.type == "Cast" and (output.dtype.is_floating or inputs[0].dtype.is_integer)):
        require(are_replicated(kinds[1:]) and not output.dtype.is_bool)
        return [np.broadcast_to(first, output.shape) if op.type == "BroadcastTo" else first.reshape(output.shape)]
    if op.type in ("Prod", "Sum"):
        reduced = tuple(axes(inputs[1], first.ndim))
        # A product grows with the rows if one factor does, and a sum if all its terms do.
        agrees = first.sum(reduced) <= 1 if op.type == "Prod" else first.all(reduced) == first.any(reduced)
        require(np.all(agrees))
        return [np.reshape(first.any(reduced), output.shape)]
    require(len(inputs) == 2)
    if op.type == "BroadcastArgs":
        return [_larger(inputs, kinds, order, output.shape[0])]
    second = _marks(inputs[1], kinds[1])
    if op.type == "Maximum":
        return [_larger(inputs, kinds, order, output.shape.num_elements()).reshape(output.shape)]
    if op.type == "Mul" and not np.any(first & second):
        return [first | second]
    if op.type in ("AddV2", "Minimum") and np.all(first == second):
        return [first | second]
    if op.type == "AddV2" and any(map(is_zero, inputs, kinds)):
        return [first | second]
    if op.type in ("Equal", "NotEqual") and np.all(first == second) and order.selection is None:
        return [np.zeros(output.shape, bool)]
    raise CrossesRows


def _larger(inputs: list[tf.Tensor], kinds: Sequence[Kind], order: Order, length: int) -> np.ndarray:
    """Returns which entries count rows after two shapes are broadcast. Every node has at least one row."""
    marks, ones = [], []
    for tensor, kind in zip(inputs, kinds, strict=True):
        entries = known_entries(tensor)
        require(rank(tensor) == max(map(rank, inputs)))
        padding = length - len(entries)
        marks.append(np.array([False] * padding + list(_marks(tensor, kind).ravel())))
        ones.append(np.array([entry == 1 and order == IN_ORDER for entry in [1] * padding + entries]))
    either: np.ndarray = marks[0] | marks[1]
    require(all(np.all(own | one | ~either) for own, one in zip(marks, ones, strict=True)))
    return either
