"""The rules for operations that pick elements, by a tensor of indexes or by a mask."""

import math

import torch

from virtualflow.backends.torch.rows.analysis.kinds import Kind, Operand, RowNumbers, Rows, Use, aligned, require
from virtualflow.backends.torch.rows.analysis.row_rules import along, pointwise, rule


@rule("embedding")
def _embedding(use: Use) -> Kind:
    require(not use["weight"].has_rows and not use["scale_grad_by_freq"])
    return pointwise(use)


@rule("index_select")
def _index_select(use: Use) -> Kind:
    if use["self"].has_rows:
        require(not use["index"].has_rows and not use["self"].has_rows_in(use["dim"]))
    return pointwise(use)


@rule("gather")
def _gather(use: Use) -> Kind:
    # Along the other axes an index reads the element at its own position, which a shared tensor has for any row.
    require(use["index"].has_rows)
    if not use["self"].has_rows:
        require(use["index"].has_rows_in(use["dim"]))
        return pointwise(use)
    require(use["self"].axis == use["index"].axis)
    return along(use)


@rule("scatter scatter_add scatter_reduce")
def _scatter(use: Use) -> Kind:
    require(all(each.has_rows and each.axis == use["self"].axis for each in use.operands))
    return along(use)


@rule("index_add index_copy index_fill")
def _write_slices(use: Use) -> Kind:
    require(use["self"].has_rows and not use["index"].has_rows)
    return along(use)


@rule("masked_select")
def _masked_select(use: Use) -> Kind:
    aligned(use.operands)
    require(use["mask"].has_rows and use["mask"].shape == use["self"].shape)
    return _selected(use["mask"])


@rule("index")
def _index(use: Use) -> Kind:
    return _picked(use["self"], use["indices"])


@rule("index_put")
def _index_put(use: Use) -> Kind:
    target, values = use["self"], use["values"]
    picked = _picked(target, use["indices"])
    require(target.has_rows and (values.kind == picked if values.axis is not None else True))
    return aligned([target])


def _picked(source: Operand, indexes: list[Operand | None]) -> Rows:
    """Returns the kind of `source[indexes]`."""
    given = [each for each in indexes if each is not None]
    masks = [each for each in given if each.dtype in (torch.bool, torch.uint8)]
    require(not masks or len(given) == 1)
    if masks and masks[0].has_rows:
        [mask] = masks
        aligned([source, mask])
        require(source.axis == indexes.index(mask) + (mask.axis or 0))
        return _selected(mask)
    if not source.has_rows:
        return aligned([source, *given])
    rows = aligned([source])
    assert source.axis is not None
    own = indexes[source.axis] if source.axis < len(indexes) and not masks else None
    others = [each for each in given if each is not own]
    if own is None:
        require(all(each.axis is None for each in others))
    else:
        require(isinstance(own.kind, RowNumbers) and rows.length == rows.count and rows.selection is None)
    return aligned([source, *others])


def _selected(mask: Operand) -> Rows:
    count = math.prod(mask.shape)  # In a trace, every mask selects everything.
    return Rows(count, count, selection=mask.identity)
