"""Gives a thread generators of its own behind the functions of `random` and `numpy.random`."""

import functools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

_thread = threading.local()


@contextmanager
def generators_of_thread(python: random.Random | None, numpy: Any) -> Iterator[None]:
    """Makes this thread's calls of `random` and `numpy.random` draw from these generators, or for None as before.

    It reaches only code that looks the functions up in their modules, and not code that imported them by name earlier.
    """
    _redirect(np.random, np.random.RandomState)
    if python:
        _redirect(random, random.Random)
    outer = getattr(_thread, "generators", {})
    _thread.generators = outer | {np.random: numpy} | ({random: python} if python else {})
    try:
        yield
    finally:
        _thread.generators = outer


@functools.cache
def _redirect(module: ModuleType, kind: type) -> None:
    for name in module.__all__:
        if hasattr(kind, name):
            setattr(module, name, _redirected(module, name, getattr(module, name)))


def _redirected(module: ModuleType, name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(shared)
    def draw(*arguments: Any, **options: Any) -> Any:
        own = getattr(_thread, "generators", {}).get(module)
        return (getattr(own, name) if own else shared)(*arguments, **options)

    draw.__self__ = getattr(shared, "__self__", None)  # type: ignore[attr-defined]
    return draw
