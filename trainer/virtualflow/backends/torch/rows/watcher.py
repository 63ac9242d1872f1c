"""The mode under which a node runs when it must act at a site, or tell whether the function is still the same."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from virtualflow.backends.torch.internals import tracing
from virtualflow.backends.torch.rows.counts import TOKEN_LOSSES
from virtualflow.backends.torch.rows.division import ANY_TOKEN_MEAN, Form, Places, Site

_SMALL = 8
"""An integer below this is most likely an axis or a setting, and a larger one a length."""
_LENGTHS, _FLOATS = {int, np.int64, np.int32}, {float, np.float64, np.float32}


class Actor(Protocol):
    """What a node does at its sites."""

    def act(self, site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the result that the function goes on with, in place of the call's own."""


class Observer(Protocol):
    """Is told of each call of a run."""

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None: ...


class Signature(NamedTuple):
    """What a run has done, in so far as its division may depend on that."""

    calls: int
    """A hash of what it has called, in what order, on which tensors and with which settings."""
    numbers: list[Any]
    """The lengths and floats among the arguments, which vary with a batch's width or a scheduled weight."""


class Signer:
    """Makes the `Signature` of a run on so many rows."""

    def __init__(self, inputs: Iterable[Any], rows: int) -> None:
        self._rows = rows
        self._entries: list[Any] = [rows]
        self._numbers: list[Any] = []
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._note_results(list(inputs))

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._entries.append(function)
        self._note_arguments(args)
        if kwargs:
            self._note_arguments(kwargs.values())
        self._note_results(result)

    def note_graph(self, loss: Any) -> None:
        """Adds what autograd knows of compiled code, whose calls no mode sees. Each compilation has its own class."""
        if isinstance(loss, torch.Tensor):
            self._entries += map(type, tracing.graph_nodes(loss))

    def finish(self, loss: Any) -> Signature:
        self._note_arguments([loss])
        return Signature(hash((*self._entries, len(self._numbers))), self._numbers)

    def _note_arguments(self, values: Iterable[Any]) -> None:
        add = self._entries.append
        for value in values:
            kind = type(value)
            if kind is int and value < _SMALL:
                add(2 * value)  # Python hashes -1 and -2 alike.
            elif kind in _LENGTHS:
                add(int)
                # A length that varies with the width still shows here when it stops covering whole rows.
                self._numbers += value, not value % self._rows
            elif kind in _FLOATS:
                add(not value)
                self._numbers.append(value)
            elif kind is bool or kind is str or value is None:
                add(value)
            elif kind is tuple or kind is list:
                self._note_arguments(value)
            elif kind is slice:
                self._note_arguments((value.start, value.stop, value.step))
            else:
                made = self._made.get(id(value))
                add(made[1] if made and made[0]() is value else kind)

    def _note_results(self, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            self._made[id(result)] = weakref.ref(result), len(self._entries)
            self._entries.append(2 * result.ndim + result.requires_grad)
        elif isinstance(result, tuple | list) and type(result) is not torch.Size:
            for each in result:
                self._note_results(each)


class Watcher(TorchFunctionMode):
    """Hands the calls at sites to an actor, and tells the observers of all calls."""

    def __init__(self, sites: Iterable[Site], actor: Actor, *observers: Observer) -> None:
        self._sites = {site.place: site for site in sites}
        self._names = {place.partition(" ")[0] for place in self._sites}
        self._any_token_mean = ANY_TOKEN_MEAN in self._sites
        self._actor, self._observers, self._places = actor, observers, Places()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._any_token_mean and func in TOKEN_LOSSES and kwargs.get("reduction", "mean") == "mean":
            result = self._actor.act(Site(ANY_TOKEN_MEAN, Form.TOKENS), func, args, kwargs)
        elif torch.compiler.is_compiling() or func.__name__ not in self._names:
            result = func(*args, **kwargs)
        else:
            site = self._sites.get(self._places.next(func.__name__, tracing.caller_of_mode()))
            result = self._actor.act(site, func, args, kwargs) if site else func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            for observer in self._observers:
                observer.note(func, args, kwargs, result)
        return result


tracing.never_compile_alone(Watcher.__torch_function__)
