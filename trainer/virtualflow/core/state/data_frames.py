"""Turns pandas's data frames and series into plain values and arrays, and back.

This is part of the checkpoint format.
"""

import sys
from typing import Any

import numpy as np


class UnknownColumn(Exception):
    """A column holds values that would not be restored as they are."""


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")  # We do not require pandas, and a script that has a frame has loaded it.
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def take_apart(frame: Any) -> dict[str, Any]:
    """Returns the index and the columns without copying their arrays, or raises `UnknownColumn`."""
    if frame.ndim == 1:
        return {"index": _index(frame.index), "name": frame.name, "values": _column(frame)}
    columns = [_column(column) for _, column in frame.items()]
    return {"index": _index(frame.index), "labels": _index(frame.columns), "columns": columns}


def put_together(parts: dict[str, Any], old: Any) -> Any:
    """Returns the frame or series that was taken apart. It changes `old` in place if that is of the same kind."""
    pandas = sys.modules["pandas"]
    if "values" in parts:
        frame = _series(parts["values"]).rename(parts["name"])
    else:
        frame = pandas.DataFrame(dict(enumerate(map(_series, parts["columns"]))))
        frame.columns = _make_index(parts["labels"])
    index = _make_index(parts["index"])
    frame = frame.set_axis(index) if frame.size else frame.reindex(index)
    if type(old) is not type(frame):
        return frame
    old.__init__(frame)
    return old


def _index(index: Any) -> dict[str, Any]:
    if isinstance(index, sys.modules["pandas"].RangeIndex):
        return {"names": list(index.names), "range": range(index.start, index.stop, index.step)}
    levels = [_column(index.get_level_values(level).to_series()) for level in range(index.nlevels)]
    return {"names": list(index.names), "levels": levels}


def _make_index(parts: dict[str, Any]) -> Any:
    pandas, names = sys.modules["pandas"], parts["names"]
    if "range" in parts:
        return pandas.RangeIndex.from_range(parts["range"], name=names[0])
    levels = [pandas.Index(series, dtype=series.dtype) for series in map(_series, parts["levels"])]
    return levels[0].rename(names[0]) if len(levels) == 1 else pandas.MultiIndex.from_arrays(levels, names=names)


def _column(series: Any) -> dict[str, Any]:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return {"codes": series.cat.codes.to_numpy(), "categories": _index(dtype.categories), "ordered": dtype.ordered}
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        array = series.to_numpy()
        return {"dtype": str(dtype), "array": array.view(np.int64) if dtype.kind in "mM" else array}
    items = series.tolist()
    if not isinstance(dtype, np.dtype):  # Such a type has one missing value, into which it turns None.
        items = [None if is_missing else item for item, is_missing in zip(items, series.isna(), strict=True)]
    if any(kind.__module__.startswith("pandas") for kind in set(map(type, items))):
        raise UnknownColumn
    return {"dtype": str(dtype), "items": items}


def _series(parts: dict[str, Any]) -> Any:
    pandas = sys.modules["pandas"]
    if "codes" in parts:
        categories = _make_index(parts["categories"])
        return pandas.Series(pandas.Categorical.from_codes(parts["codes"], categories, parts["ordered"]))
    if "array" in parts:
        return pandas.Series(parts["array"].view(parts["dtype"]))
    return pandas.Series(parts["items"], dtype=parts["dtype"])
