"""Finds the random generators and iterators that some code can reach. They make its results depend on its past."""

import functools
import inspect
import io
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from virtualflow.core.codec import Tree
from virtualflow.core.own_code import is_own_function
from virtualflow.core.state.flat_values import Flattener, Restorer, attributes_of, is_own_class
from virtualflow.core.state.outside_variables import variables_used_by
from virtualflow.core.state.savers import saver_of

_MOST_OBJECTS = 50_000
_LEAVES = str, bytes, int, float, np.ndarray, np.generic
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def reachable(root: object) -> list[Any]:
    """Returns the objects that `root` can reach, in a fixed order.

    It follows attributes, collections, closures, and the globals of the script's own functions.
    """
    found, seen = [root], {id(root)}
    for holder in found:
        for value in _held_by(holder):
            if len(found) < _MOST_OBJECTS and not isinstance(value, _LEAVES) and id(value) not in seen:
                seen.add(id(value))
                found.append(value)
    return found


def _held_by(holder: Any) -> list[Any]:
    if (saver := saver_of(holder)) and (parts := saver.searched(holder)) is not None:
        return parts
    if isinstance(holder, io.IOBase):
        return []
    if inspect.isfunction(holder):
        is_own = is_own_function(holder)
        used = [value for name, value in variables_used_by(holder) if is_own or name in holder.__code__.co_freevars]
        return [*used, *(holder.__defaults__ or ())]
    if inspect.isroutine(holder):
        return [getattr(holder, name, None) for name in ("__self__", "__func__")]
    if isinstance(holder, functools.partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, type):
        return [value for base in filter(is_own_class, holder.__mro__) for value in vars(base).values()]
    if isinstance(holder, dict | list | tuple):
        return list(holder.values() if isinstance(holder, dict) else holder)[:100]
    return [] if inspect.ismodule(holder) else [type(holder), *attributes_of(holder).values()]


class Generators:
    """The random generators that `root` can reach, whose states can be saved and loaded together."""

    def __init__(self, root: object) -> None:
        self.objects = reachable(root)
        found = [each for each in self.objects if isinstance(each, _GENERATORS)]
        shared = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
        self.own: list[Any] = [
            each for each in found if each not in shared and not isinstance(each, random.SystemRandom)
        ]
        """The generators other than the global ones of `random` and `numpy.random`."""
        self.own += [each for each in self.objects if (saver := saver_of(each)) and saver.is_generator(each)]
        self.holds_file = any(
            isinstance(each, io.IOBase) and not each.closed and each.readable() for each in self.objects
        )
        self.holds_shared = any(each in shared for each in found)
        """Whether it holds functions of `random` or `numpy.random` directly, and not through their module."""
        self.holds_iterator = any(
            isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in self.objects
        )

    def save(self) -> Tree:
        return [Flattener(trained=())(generator) for generator in self.own]

    def load(self, saved: Tree) -> None:
        for generator, flat in zip(self.own, saved, strict=False):
            Restorer()(flat, generator)
