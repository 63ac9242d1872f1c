"""The kinds of tensors. A kind says how a tensor's value on one virtual node relates to that on the whole batch."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import evaluate, has_own_order


class Replicated(IntEnum):
    """Every node holds the whole value. An operation on several such values gives the highest of their kinds."""

    FIXED = auto()
    """It does not depend on the batch, as a weight does not. Each node computes a part of its gradient."""
    FROM_SHAPES = auto()
    """It is like `FIXED`, but each node works it out from the shapes of its own data, such as a sequence's length."""
    WHOLE = auto()
    """It is computed from what the nodes have exchanged. Each node holds all of its gradient."""


class Opaque(Enum):
    """No exchange can give the whole batch's value."""

    COMPONENT = auto()
    """It is one of the tensors that make up a node's rows of a ragged or sparse tensor."""
    PER_NODE = auto()
    """It was deliberately computed as if the node were the whole batch."""
    UNKNOWN = auto()
    """No rule could tell what it is."""


@dataclass(frozen=True)
class Order:
    """Says which rows an axis holds, and in what order.

    Two tensors line up row by row only if their orders are equal.
    """

    selection: int | None = None
    """Identifies the mask that has picked some of the rows, so that a node may have any number."""
    shuffle: str | None = None
    """Names what has moved the rows, so that the nodes' pieces no longer follow one another in the whole value."""


IN_ORDER = Order()


@dataclass(frozen=True)
class Sharded:
    """The node holds its own rows along `axis`. A list of tensors counts as if they were stacked."""

    axis: int = 0
    order: Order = IN_ORDER
    width: int | None = field(default=None, compare=False)
    """How many entries of that axis each row has, if that is known."""


@dataclass(frozen=True)
class RowIndexes:
    """The tensor holds indexes of rows, counted from the node's first row. Further columns index further axes."""

    order: Order = IN_ORDER


@dataclass(frozen=True, eq=False)
class Sizes:
    """The tensor is a shape, or a number computed from one.

    The entries that `of_rows` selects add up over the nodes, and the others are equal on all nodes.
    """

    of_rows: np.ndarray
    order: Order = IN_ORDER


@dataclass(frozen=True)
class Summed:
    """The whole value is the sum of the nodes' values."""


@dataclass(frozen=True, eq=False)
class Averaged:
    """The whole value is the mean of the nodes' values, weighted by their rows."""

    fraction: tuple[tf.Tensor, tf.Tensor] | None = None
    """The sum and the count whose quotient it is, if the script wrote it as a quotient."""


@dataclass(frozen=True, eq=False)
class Ratio:
    """The whole value is the sum of each node's value times its `weight`, divided by the sum of `count`."""

    count: tf.Tensor
    weight: tf.Tensor
    """The same as the count, except that it may be 1 where the count is 0."""
    numerator: tf.Tensor | None = None
    """The value times the weight, if the trace holds that already."""


Partial = Summed | Averaged | Ratio
Kind = Replicated | Opaque | Sharded | RowIndexes | Sizes | Partial


class CrossesRows(Exception):
    """An operation cannot be shown to work on each node's inputs as they are."""


def require(condition: Any) -> None:
    """Raises `CrossesRows` unless the condition holds."""
    if not condition:
        raise CrossesRows


def static(tensor: tf.Tensor) -> np.ndarray:
    """Returns the value of a constant, or of integers that are computed from constants, or raises `CrossesRows`."""
    if (value := tf.get_static_value(tensor)) is not None:
        return np.asarray(value)
    op = tensor.op
    require(op.inputs and not has_own_order(op) and (tensor.dtype.is_integer or tensor.dtype.is_bool))
    require(
        op.type != "PlaceholderWithDefault" and not any(each.HasField("func") for each in op.node_def.attr.values())
    )
    return np.asarray(evaluate(op, list(map(static, op.inputs)))[tensor.value_index])


def is_zero(tensor: tf.Tensor, kind: Kind) -> bool:
    value = tf.get_static_value(tensor) if kind is Replicated.FIXED else None
    return value is not None and not np.any(value)


def rank(tensor: tf.Tensor) -> int:
    require(tensor.shape.rank is not None)
    return int(tensor.shape.rank)


def axes(given: Any, rank: int) -> list[int]:
    """Returns one axis or several, given as numbers or as a constant tensor, counted from the front."""
    return [int(axis) % max(rank, 1) for axis in np.ravel(static(given) if tf.is_tensor(given) else given)]


def are_replicated(kinds: Any) -> bool:
    return all(isinstance(kind, Replicated) for kind in kinds)
