"""Finds where a collated batch has its rows, and cuts it there.

A `collate_fn` may put the rows on any axis, or on none. So it is also given two and then four copies of one example,
and the axis that follows that number holds the rows. The examples' values play no part in this.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.nesting import SCALARS, children, copy_of_leaf, is_dense, mapped, rebuilt

Layout = int | dict[Any, "Layout"] | None
"""The axis that holds a value's rows, None if it belongs to all rows, or the layouts of a container's children."""

_FEW, _MORE = 2, 4
"""These are even, because mixing augmentations often pair the rows."""


class _Uncuttable(Exception):
    pass


@dataclass(frozen=True)
class Collated:
    """Some rows as `collate_fn` returns them."""

    value: Any
    rows: int
    layout: Layout = None
    obstacle: str | None = None
    """Why the value cannot be cut, or None if it can."""

    def cut(self, rows: range) -> Any:
        """Returns a view of some rows."""
        return self.value if len(rows) == self.rows else _cut(self.value, self.layout, rows)


def by_trial(collate: Callable[[list[Any]], Any], examples: list[Any]) -> Collated:
    """Collates the examples with a function of the script's."""
    one = next((example for example in examples if example is not None), None)
    try:
        few, more = (collate([mapped(copy_of_leaf, one) for _ in range(count)]) for count in (_FEW, _MORE))
    except Exception as error:  # If the fault is not in the copies, the next call raises it again.
        obstacle = f"collate_fn raised {type(error).__name__} on a few copies of one example"
        return Collated(collate(examples), len(examples), obstacle=obstacle)
    rows, value = len(examples), collate(examples)
    return _measured(value, rows, lambda sizes: _compare(value, few, more, "batch", sizes))


def by_first_axis(value: Any, rows: int = 1) -> Collated:
    """Describes a value that has its rows first, as `default_collate` puts them. `rows` counts if it has not."""
    return _measured(value, rows, lambda sizes: _first_axes(value, "batch", sizes))


def joined(values: list[Any], layout: Layout) -> Any:
    """Concatenates the rows of several values that have one layout."""
    first = values[0]
    if isinstance(layout, dict):
        held = [children(value) or {} for value in values]
        return rebuilt(first, {key: joined([each[key] for each in held], layout[key]) for key in layout})
    if layout is None:
        return first
    if isinstance(first, list | tuple):
        return type(first)(item for value in values for item in value)
    return torch.cat(values, layout) if isinstance(first, torch.Tensor) else np.concatenate(values, layout)


def axes_in(value: Any, layout: Layout) -> Iterator[tuple[torch.Tensor, int | None]]:
    """Yields each tensor with its axis of rows. Tensors in a list that has an item for each row are left out."""
    if isinstance(layout, dict):
        for key, item in (children(value) or {}).items():
            yield from axes_in(item, layout[key]) if key in layout else ()
    elif isinstance(value, torch.Tensor):
        yield value, layout


def _measured(value: Any, rows: int, find_layout: Callable[[dict[int, str]], Layout]) -> Collated:
    sizes: dict[int, str] = {}
    try:
        layout = find_layout(sizes)
    except _Uncuttable as cause:
        return Collated(value, rows, obstacle=str(cause))
    if len(sizes) != 1 or 0 in sizes:
        found = " and ".join(f"{name} has {size} rows" for size, name in sizes.items())
        return Collated(value, rows, obstacle=found or "nothing in it has an entry for each example")
    return Collated(value, next(iter(sizes)), layout)


def _is_array(value: Any) -> bool:
    return is_dense(value) or isinstance(value, np.ndarray)


def _compare(value: Any, few: Any, more: Any, name: str, sizes: dict[int, str]) -> Layout:
    if not type(value) is type(few) is type(more):
        raise _Uncuttable(f"the type of {name} varies")
    if _is_array(value):
        if value.shape == few.shape == more.shape:
            return None
        pairs = list(zip(few.shape, more.shape, strict=True)) if value.ndim == few.ndim == more.ndim else []
        if [pair for pair in pairs if pair[0] != pair[1]] != [(_FEW, _MORE)]:
            raise _Uncuttable(f"no axis of {name} has one entry for each example")
        sizes.setdefault(value.shape[axis := pairs.index((_FEW, _MORE))], name)
        return axis
    if isinstance(value, list | tuple) and (len(few), len(more)) == (_FEW, _MORE):
        sizes.setdefault(len(value), name)
        return 0
    held, of_few, of_more = (children(each) or {} for each in (value, few, more))
    if held and held.keys() == of_few.keys() == of_more.keys():
        return {key: _compare(held[key], of_few[key], of_more[key], f"{name}[{key!r}]", sizes) for key in held}
    # A number that is no count, such as mixup's weight, is as true of a node's rows as of the batch's.
    is_plain = not held and (type(value) in SCALARS or isinstance(value, list | tuple | dict | np.generic))
    if isinstance(value, float | np.floating) or value is few is more or (is_plain and few == more):
        return None
    raise _Uncuttable(f"{name} describes the whole batch")


def _first_axes(value: Any, name: str, sizes: dict[int, str]) -> Layout:
    if (held := children(value)) is not None:
        return {key: _first_axes(item, f"{name}[{key!r}]", sizes) for key, item in held.items()}
    if (_is_array(value) and value.ndim) or (isinstance(value, list | tuple) and value):
        sizes.setdefault(len(value), name)
        return 0
    if _is_array(value) or type(value) in SCALARS or isinstance(value, list | tuple | np.generic):
        return None
    raise _Uncuttable(f"{name} is a {type(value).__name__}")


def _cut(value: Any, layout: Layout, rows: range) -> Any:
    if isinstance(layout, dict):
        return rebuilt(value, {key: _cut(item, layout[key], rows) for key, item in (children(value) or {}).items()})
    if layout is None:
        return value
    span = slice(rows.start, rows.stop)
    return value[(slice(None),) * layout + (span,)] if layout else value[span]
