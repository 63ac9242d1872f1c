"""The kinds of tensors. A kind says how a tensor's value on one virtual node relates to that on the whole batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from virtualflow.backends.torch.internals.tracing import tree_leaves
from virtualflow.backends.torch.rows.analysis.trace import Sized
from virtualflow.backends.torch.rows.division import Form, Site


class Shared(Enum):
    """Every node holds the whole value."""

    FIXED = auto()
    """It does not depend on the batch, as a weight does not."""
    TOTAL = auto()
    """It is computed from what the nodes have exchanged."""


@dataclass(frozen=True)
class Rows:
    """The node holds its own rows along one axis. Two tensors line up row by row only if their kinds are equal.

    Entry `i` of that axis belongs to row `i // inner % count`. So flattening (rows, time) gives an `inner` of the time
    steps, and flattening (time, rows) gives 1.
    """

    length: int
    count: int
    inner: int = 1
    selection: int | None = None
    """Identifies the mask that has picked some elements. They stand for rows, and a node may have any number."""


@dataclass(frozen=True)
class RowNumbers:
    """The tensor is `arange(rows)`, which is good only for picking something from each row."""


@dataclass(frozen=True)
class Partial:
    """The value is the node's part of a reduction over rows."""

    form: Form
    count: int | None = None
    """Identifies what weights the nodes. Terms can be added only if they have the same."""
    sites: tuple[Site, ...] = ()
    """A node learns its weight at the last of these sites."""
    is_plain: bool = True
    """Whether a node with no token gets a gradient of zero, and not NaN, without any help."""


@dataclass(frozen=True)
class Crossed:
    """No node can compute the value from its own rows. That matters only if the value is used."""

    cause: str


Kind = Shared | Rows | RowNumbers | Partial | Crossed


class CrossesRows(Exception):
    """An operation cannot be shown to work on each node's inputs as they are."""


def require(condition: Any) -> None:
    """Raises `CrossesRows` unless the condition holds."""
    if not condition:
        raise CrossesRows


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as a rule sees it."""

    kind: Kind
    shape: tuple[int, ...]
    axis: int | None
    dtype: torch.dtype
    requires_grad: bool
    identity: int
    """It is equal for tensors that were computed in the same way from the same tensors."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def has_rows(self) -> bool:
        return isinstance(self.kind, Rows)

    def has_rows_in(self, dims: Any) -> bool:
        """Returns whether the rows lie along one of these axes. As in PyTorch, None or an empty list means all."""
        dims = [dims] if isinstance(dims, int) else dims
        return self.has_rows and (not dims or self.axis in [dim % self.rank for dim in dims])


@dataclass(frozen=True)
class Use:
    """One operation as a rule sees it. Indexing it gives an argument by its name."""

    name: str
    args: dict[str, Any]
    shapes: list[tuple[int, ...]]
    """The shapes of the outputs."""
    axes: list[int | None]
    place: str
    rows: int
    """How many rows the traced run has had."""
    fewest_rows: int
    """The least that a virtual node has, counting those that have none."""

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)

    @property
    def operands(self) -> list[Operand]:
        return [each for each in tree_leaves(self.args) if isinstance(each, Operand)]

    @property
    def sizes(self) -> list[Sized]:
        return [each for each in tree_leaves(self.args) if isinstance(each, Sized)]


Rule = Callable[[Use], Kind]


def aligned(operands: Iterable[Operand]) -> Rows:
    """Returns the one way in which these operands hold rows. The others must be shared."""
    kinds = {each.kind for each in operands if not isinstance(each.kind, Shared)}
    kind = kinds.pop() if len(kinds) == 1 else None
    if not isinstance(kind, Rows):
        raise CrossesRows
    return kind


def reduced(use: Use, rows: Rows, reduction: str) -> Kind:
    """Returns the kind of a sum or a mean over rows."""
    if reduction == "none":
        return rows
    if reduction == "sum":
        return Partial(Form.SUM)
    if rows.selection is None:
        return Partial(Form.MEAN)
    return Partial(Form.SELECTED, rows.selection, (Site(use.place, Form.SELECTED),))
