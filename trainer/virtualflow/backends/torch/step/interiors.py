"""What a function changes within libraries' objects, long collections and large arrays."""

from collections.abc import Callable
from typing import Any

import torch

from virtualflow.backends.torch.contents import checksums_of
from virtualflow.backends.torch.internals.modules import own_attributes
from virtualflow.backends.torch.step.surroundings import Surroundings
from virtualflow.core.state.background import Background
from virtualflow.core.state.flat_values import attributes_of, is_handle, is_plain
from virtualflow.core.state.savers import saver_of


class Interiors:
    """Checksums of all that `Surroundings` does not look into. Make this before the function runs."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._before = self._checksums(self._values())

    def find_result(self, run_again: Callable[[], None]) -> str | None:
        """Names a value that has changed and that is no cache. `run_again` runs the same node each time."""
        if not (changes := self._changes()):
            return None
        for name, value in changes.items():
            is_table = isinstance(value, dict) and not any(isinstance(item, float) for item in value.values())
            if isinstance(value, float) or (name in self._surroundings.large and not is_table):
                return name
        run_again()
        self._changes()
        run_again()
        return next(iter(self._changes()), None)

    def _changes(self) -> dict[str, Any]:
        """Returns the values that have changed since this was made or last asked, by name."""
        values = self._values()
        before, self._before = self._before, self._checksums(values)
        return {name: value for name, value in values.items() if before.get(name) != self._before[name]}

    def _values(self) -> dict[str, Any]:
        values, followed = dict(self._surroundings.large), self._surroundings.values
        backgrounds = self._surroundings.background, Background()  # A thread may have begun or ended meanwhile.
        for name, owner in self._surroundings.foreign.items():
            if issubclass(type(owner), torch.nn.Module):
                attributes = own_attributes(owner)
            elif any(each.owns(owner) for each in backgrounds):
                continue
            elif is_plain(type(owner)) and not (is_handle(type(owner)) or saver_of(owner)):
                attributes = attributes_of(owner)
            else:
                values[name], attributes = owner, {}
            values |= {place: value for key, value in attributes.items() if (place := f"{name}.{key}") not in followed}
        of_data = tuple(f"{name}." for name in self._surroundings.datasets)
        return {name: value for name, value in values.items() if not name.startswith(of_data)}

    def _checksums(self, values: dict[str, Any]) -> dict[str, int]:
        return dict(zip(values, checksums_of(values.values(), self._surroundings.held), strict=True))
