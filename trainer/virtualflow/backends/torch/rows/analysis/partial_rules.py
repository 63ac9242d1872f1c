"""The arithmetic that can be done on the nodes' parts of a reduction, before those are combined."""

from dataclasses import replace
from typing import Any

from virtualflow.backends.torch.rows.analysis.kinds import CrossesRows, Kind, Operand, Partial, Shared, Use, require
from virtualflow.backends.torch.rows.analysis.row_rules import COPIES, RESHAPES, TRANSPOSES
from virtualflow.backends.torch.rows.analysis.trace import Sized
from virtualflow.backends.torch.rows.division import Form, Site

WEIGHTED = Form.MEAN, Form.TOKENS, Form.SELECTED
"""The nodes' weights add up to 1, so a term that all nodes have, such as a penalty on weights, counts once."""
LINEAR = (*WEIGHTED, Form.SUM, Form.QUOTIENT)
_COUNTS = Form.SUM, Form.FLOOR, Form.OFFSET
_KEEPING = {*COPIES, *RESHAPES, *TRANSPOSES, "neg", "sum", "mean", "select", "slice", "unbind", "expand", "diagonal"}


def partial_kind(use: Use) -> Kind:
    """Returns the kind of the result of an operation that has a `Partial` among its inputs."""
    require(all(isinstance(each.kind, Partial | Shared) for each in use.operands))
    if use.name in ("mul", "div"):
        return _scaled(use)
    require(not use.sizes)
    if use.name in _KEEPING:
        source = use["self"]
        require(use["dtype"] is None or use["dtype"].is_floating_point or not source.dtype.is_floating_point)
        require(use["dtype"] is None or str(use["dtype"]) != "torch.bool")
        require(source.kind.form in LINEAR or (use.name in COPIES and source.kind.form in _COUNTS))
        return source.kind
    if use.name in ("add", "clamp", "clamp_min") and (guarded := _guarded_count(use)):
        return guarded
    if use.name in ("add", "sub", "rsub"):
        return _combined([use["self"], use["other"]])
    if use.name == "lerp" and not _part(use["weight"]):
        return _combined([use["self"], use["end"]])
    if use.name == "copy":
        require(use["self"].dtype.is_floating_point)
        return _combined([use["src"]])
    require(use.name in ("stack", "cat"))
    return _combined(use["tensors"])


def _part(value: Any) -> Partial | None:
    return value.kind if isinstance(value, Operand) and isinstance(value.kind, Partial) else None


def _combined(terms: list[Any]) -> Partial:
    parts = [part for part in map(_part, terms) if part]
    require(parts and parts[0].form in LINEAR)
    first = parts[0]
    require(all((part.form, part.count) == (first.form, first.count) for part in parts))
    if first.form not in WEIGHTED:
        require(all(_part(term) or term == 0 for term in terms))  # Python's `sum` starts from 0.
    sites = tuple(dict.fromkeys(site for part in parts for site in part.sites))
    return replace(first, sites=sites, is_plain=all(part.is_plain for part in parts))


def _scaled(use: Use) -> Partial:
    require(use["rounding_mode"] is None)
    value, factor = use["self"], use["other"]
    if use.name == "mul" and not _part(value):
        value, factor = factor, value
    if not (part := _part(value)) or part.form not in LINEAR:
        raise CrossesRows
    if divisor := _part(factor):
        require(use.name == "div" and part.form is Form.SUM and divisor.form in _COUNTS)
        require(not factor.requires_grad and not factor.shape)
        site = Site(use.place, Form.QUOTIENT)
        return Partial(Form.QUOTIENT, hash(use.place), (site, *divisor.sites))
    if isinstance(factor, Sized):
        power = factor.power and factor.power * (1 if use.name == "mul" else -1)
        require((part.form, power) in ((Form.SUM, -1), (Form.MEAN, 1)))
        return Partial(Form.MEAN if part.form is Form.SUM else Form.SUM)
    return replace(part, is_plain=part.is_plain and not (isinstance(factor, Operand) and factor.requires_grad))


def _guarded_count(use: Use) -> Partial | None:
    """Returns the kind of a count that is kept away from 0, so that it can be divided by."""
    count, constant = use["self"], use["other"] if use.name == "add" else use["min"]
    if _part(count) != Partial(Form.SUM) or not isinstance(constant, int | float) or not constant:
        return None
    require(use["max"] is None and use["alpha"] in (None, 1))
    form = Form.OFFSET if use.name == "add" else Form.FLOOR
    return Partial(form, sites=(Site(use.place, form),))
