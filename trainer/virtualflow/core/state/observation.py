"""A call's state as `virtualflow check` compares it. It is read from the objects, and not from what would be sent."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.flat_values import attributes_of, has_state_dict
from virtualflow.core.state.outside_variables import outside_variables

T = TypeVar("T")


def with_unique_names(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Returns the values by name, with " (another)" added to a name that is already taken."""
    values: dict[str, T] = {}
    for name, value in named:
        while name in values:
            name += " (another)"
        values[name] = value
    return values


def hashes_of(named: Iterable[tuple[str, Any]], model: object) -> dict[str, str | None]:
    """Returns a hash of each value. References to the model are not followed, as its weights have their own names."""
    return with_unique_names(
        (name, content_hash(value.state_dict() if has_state_dict(value) else value, skipped=model))
        for name, value in named
    )


def state_of(owner: object) -> Iterator[tuple[str, Any]]:
    """Yields each piece of state of an object such as a callback, under a name that is fit for a person."""
    kind = type(owner).__name__
    if has_state_dict(owner):
        yield f"{kind}.state_dict()", owner
        return
    yield from ((f"{kind}.{name}", value) for name, value in sorted(attributes_of(owner).items()))
    outside = dict(outside_variables(owner))
    yield from ((f"the variable {name} that {kind} uses", value) for name, value in outside.items())
