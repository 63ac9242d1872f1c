"""What a function does to the script's objects, besides computing a loss.

A worker runs it for its own nodes only, so whatever it counts, collects or leaves behind would depend on the mapping.
When something has changed, one node is run twice more, and the second run shows what kind of change it is:

- A value that grows or changes again is refused.
- A tensor that is stored again, such as an activation that a hook keeps, is the node's own. It is replaced after each
  step by a `Leftover`, which refuses to be used. A third run, with that in its place, refuses a function that reads it.
- What the second run leaves alone is a cache, and stays. A plain number counts as one only on a module, as the length
  of a cached table does, since elsewhere it is most likely a result.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import is_
from typing import Any, NoReturn

import numpy as np
import torch

from virtualflow.backends.torch.step.interiors import Interiors
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.surroundings import Surroundings
from virtualflow.core.state.outside_variables import UNSET

_ALWAYS = 2
"""The `Interiors` are compared in so many steps of a function, whatever that costs."""
_SHARE = 0.002
"""Later they take at most this share of the time."""
_CHEAP_SECONDS = 0.05
"""Interiors that take less to read are compared at the start of every evaluation."""
_NUMBERS = int, float, complex, np.number, np.bool_
_ADVICE = (
    "It runs once for each virtual node, on whichever worker has that node, so {} would depend on the workers. Do that "
    "in the loop's body, or compute metrics with vf.evaluate. A model's own state belongs in a buffer."
)

_is_leftover: dict[tuple[object, str], bool] = {}
"""For each function and variable that has been found harmless, whether the variable holds a node's own tensor."""


def code_of(function: object) -> object:
    """Returns what stays the same for a function that the script makes anew in each step."""
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__code__", type(function))


class Leftover:
    """Stands where a function has stored a tensor of one virtual node."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which only the function of vf.backward can use>"

    def _refuse(self, *arguments: object) -> NoReturn:
        raise refusal(
            f"{self._name} was stored by the function of vf.backward, and would hold only the last virtual node's "
            "rows. Compute it again where it is needed, within the function or in vf.evaluate. Rows cannot carry a "
            "state from batch to batch: start it anew in the function, or make it part of the batch."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        flat = [*args, *(kwargs or {}).values()]
        flat += [item for each in flat if isinstance(each, list | tuple) for item in each]
        next(each for each in flat if isinstance(each, cls))._refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __getitem__ = __iter__ = __float__ = __int__ = __neg__ = __lt__ = __gt__ = __array__ = _refuse
    __len__ = __rtruediv__ = __rmatmul__ = __le__ = __ge__ = __abs__ = __round__ = _refuse


@dataclass
class Pace:
    """Decides in which steps of a function its `Interiors` are compared."""

    steps: int = 0
    seconds: float = 0.0
    """How long it last took to read them."""
    last: float = 0.0

    def is_due(self, now: float) -> bool:
        """Counts a step."""
        self.steps += 1
        return self.steps <= _ALWAYS or now >= self.last + 2 * self.seconds / _SHARE

    def restart_if_cheap(self) -> None:
        if self.seconds < _CHEAP_SECONDS:
            self.steps = 0


class SideEffects:
    """Watches the script's objects while one of its functions runs, from `begin` to `settle` in each step."""

    _before: Surroundings

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], modules: Mapping[str, torch.nn.Module], pace: Pace
    ) -> None:
        self._parameters, self._modules, self._pace = parameters, modules, pace
        self._function: object = None
        self._interiors: Interiors | None = None

    def begin(self, function: object) -> dict[str, Any]:
        """Returns the script's own random generators that the function can reach, by name."""
        is_same, self._function = function is self._function, function
        self._interiors, start = None, time.monotonic()
        if self._pace.is_due(start):
            self._before = self._look()
            self._interiors = Interiors(self._before)
            self._pace.last, self._pace.seconds = start, time.monotonic() - start
        elif is_same and self._before.is_current():
            self._before.contents = self._before.read_contents()
        else:
            self._before = self._look()
        self._sums = self._read_sums()
        for name in self._before.iterators:
            raise refusal(f"The function uses the iterator {name}. " + _ADVICE.format("what it yields"))
        return self._before.generators

    def settle(self, run_again: Callable[[], None]) -> None:
        """Refuses what the nodes have changed, unless it is harmless. `run_again` runs the same node each time."""
        for name, before, after in zip(self._parameters, self._sums, self._read_sums(), strict=False):
            if before != after:
                raise refusal(f"The function changes the parameter {name}. " + _ADVICE.format("its value"))
        interiors, self._interiors = self._interiors, None
        if interiors and (found := interiors.find_result(run_again)):
            raise refusal(f"The function changes {found}. " + _ADVICE.format("its value"))
        if not (self._before.is_current() and self._before.contents == self._before.read_contents()):
            self._settle_variables(run_again)

    def _look(self) -> Surroundings:
        return Surroundings(self._function, self._parameters, self._modules)

    def _read_sums(self) -> list[float]:
        return _sums(self._parameters) if self._before.mentions_data else []

    @property
    def _code(self) -> object:
        return code_of(self._function)

    def _settle_variables(self, run_again: Callable[[], None]) -> None:
        now = self._look()
        if not (changed := _changes(self._before, now)):
            return
        for name in changed:
            value = now.find(name)
            if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
                raise refusal(
                    f"The function trains {name}, which is not in the state of vf.epochs. List it or its module in "
                    "`state`, or freeze it with requires_grad_(False)."
                )
        if unknown := [name for name in changed if (self._code, name) not in _is_leftover]:
            now = self._judge(unknown, run_again)
        for name in changed:
            if _is_leftover[self._code, name] and name in now.holders:
                now.assign(name, Leftover(name))

    def _judge(self, names: list[str], run_again: Callable[[], None]) -> Surroundings:
        run_again()
        first = self._look()
        tensors = {name: each.detach().clone() for name in names if torch.is_tensor(each := first.find(name))}
        run_again()
        second = self._look()
        again, stored = _changes(first, second), []
        for name in sorted(names, key=len):
            old, new = first.find(name), second.find(name)
            is_steady = first.contents.get(name) == second.contents.get(name)
            if isinstance(new, _NUMBERS):
                holder = second.holders[name][0]
                is_harmless = old == new and isinstance(new, int) and isinstance(holder, torch.nn.Module)
            elif new is not self._before.find(name) or isinstance(new, dict):
                is_harmless = is_steady or old is not new
            elif torch.is_tensor(new):
                # What is changed in place is no cache. It must be scratch space, which every run fills anew.
                is_harmless = name in again and torch.allclose(tensors[name], new, atol=0, equal_nan=True)
            else:
                is_harmless = is_steady and any(each.startswith(f"{name}[") for each in again)
            if not is_harmless:
                raise refusal(f"The function changes {name}. " + _ADVICE.format("its value"))
            if old is not new and (torch.is_tensor(new) or isinstance(new, tuple | np.ndarray)):
                stored.append(name)
        if held := [name for name in stored if name in second.holders]:
            for name in held:
                second.assign(name, Leftover(name))
            run_again()  # If it reads one of those, each node has read what the node before it stored.
            second = self._look()
        _is_leftover.update({(self._code, name): name in stored for name in names})
        return second


@contextmanager
def stored_tensors_undone(function: object, modules: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    """Gives back their values to the script's variables in which a function stores tensors meanwhile."""
    before = Surroundings(function, {}, modules)
    try:
        yield
    finally:
        after = Surroundings(function, {}, modules)
        for name, old in before.values.items():
            new = after.values.get(name, old)
            if new is not old and old is not UNSET and issubclass(type(new), torch.Tensor | tuple):
                before.assign(name, old)


def _changes(before: Surroundings, after: Surroundings) -> list[str]:
    """Returns the names whose values are other objects, or have changed in place."""
    values = before.values
    is_same = len(values) == len(after.values) and all(map(is_, values.values(), after.values.values()))
    if is_same and before.contents == after.contents:
        return []
    names = [name for name, value in after.values.items() if name not in values or values[name] is not value]
    return names + [name for name, mark in after.contents.items() if before.contents.get(name, mark) != mark]


def _sums(parameters: Mapping[str, torch.Tensor]) -> list[float]:
    """Returns a number for each parameter that changes with its values."""
    if not parameters:
        return []
    tensors = [
        torch.view_as_real(each.detach()) if each.is_complex() else each.detach() for each in parameters.values()
    ]
    return torch.stack([each.sum(dtype=torch.float64).to(tensors[0].device) for each in tensors]).nan_to_num().tolist()
