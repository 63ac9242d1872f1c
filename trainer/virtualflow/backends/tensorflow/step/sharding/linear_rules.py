"""The rules for operations that can work on a node's part of a sum or a mean before the parts are combined."""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from virtualflow.backends.tensorflow.step.sharding.kinds import (
    Averaged,
    CrossesRows,
    Kind,
    Opaque,
    Partial,
    Ratio,
    Replicated,
    Sizes,
    Summed,
    are_replicated,
    is_zero,
    require,
)

UNCHANGED = {"Identity", "StopGradient", "EnsureShape", "CheckNumerics", "Cast"}
LINEAR = {
    *("Reshape", "Squeeze", "ExpandDims", "Transpose", "BroadcastTo", "Tile", "ReverseV2", "Neg"),
    *("StridedSlice", "Slice", "GatherV2", "Unpack", "SplitV", "Sum", "Mean", "Cumsum"),
}
"""The operations that are linear in their first input."""
_ADDING = {"Add", "AddV2", "Sub", "AddN", "Pack", "ConcatV2"}


def summands(op: tf.Operation) -> range:
    """Returns the places of the inputs that an operation adds up or joins, which are none for other operations."""
    return range(len(op.inputs) - (op.type == "ConcatV2") if op.type in _ADDING else 0)


def adds_up(kind: Kind) -> bool:
    """Returns whether the whole value of this kind is the sum of the nodes' values."""
    return isinstance(kind, Summed) or (isinstance(kind, Sizes) and bool(kind.of_rows.all()))


def follow_partial(op: tf.Operation, kinds: Sequence[Kind]) -> Kind:
    """Returns the kind of all outputs of an operation that has a `Partial` input, or raises `CrossesRows`."""
    first, source, output = kinds[0], op.inputs[0], op.outputs[0]
    parts = [tensor for tensor, kind in zip(op.inputs, kinds, strict=True) if isinstance(kind, Partial)]
    require(output.shape.is_fully_defined() or not parts[0].shape.is_fully_defined())
    if places := summands(op):
        return _of_sum([kinds[place] for place in places if not is_zero(op.inputs[place], kinds[place])])
    if op.type in ("Mul", "MulNoNan"):
        return _of_product(*kinds)
    if op.type in ("RealDiv", "DivNoNan"):
        return _of_quotient(op, *kinds)
    require(isinstance(first, Partial))
    if op.type == "UnsortedSegmentSum" and kinds[1] is Opaque.COMPONENT:  # An embedding's gradient is made dense.
        return _scaled(first)
    require(are_replicated(kinds[1:]))
    if op.type in UNCHANGED or (op.type == "Sum" and source.shape.rank == 0):
        require(output.dtype.is_floating or (output.dtype.is_integer and source.dtype.is_integer))
        return first
    require(op.type in LINEAR and source.shape.is_fully_defined())
    require(output.dtype.is_floating or op.type != "Mean")
    return _scaled(first)


def _scaled(kind: Kind) -> Kind:
    if isinstance(kind, Ratio):
        return replace(kind, numerator=None)
    return Averaged() if isinstance(kind, Averaged) else kind


def _counts_rows(kind: Kind) -> bool:
    """Returns whether a value of this kind is the number of rows, times something that all nodes agree on."""
    return isinstance(kind, Sizes) and adds_up(kind) and kind.order.selection is None


def _of_sum(kinds: Sequence[Kind]) -> Kind:
    if all(map(adds_up, kinds)):
        return Summed()
    if all(isinstance(kind, Averaged | Replicated) for kind in kinds):
        return Averaged()
    first = kinds[0]
    require(isinstance(first, Ratio) and all(isinstance(kind, Ratio) and kind.weight is first.weight for kind in kinds))
    return _scaled(first)


def _of_product(*kinds: Kind) -> Kind:
    part, factor = kinds if isinstance(kinds[0], Partial) else reversed(kinds)
    if isinstance(factor, Replicated):
        return _scaled(part)
    require(isinstance(part, Averaged) and _counts_rows(factor))
    return Summed()


def _of_quotient(op: tf.Operation, above: Kind, below: Kind) -> Kind:
    numerator, count = op.inputs
    if isinstance(below, Replicated):
        return _scaled(above)
    if isinstance(above, Summed) and _counts_rows(below):
        return Averaged((numerator, count))
    if isinstance(above, Summed) and adds_up(below) and count.shape.rank == 0:
        return Ratio(count, count, numerator)
    raise CrossesRows
