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
def generators_of_thread(python: random.Random, numpy: np.random.RandomState) -> Iterator[None]:
    """Makes this thread's calls of `random` and `numpy.random` draw from these generators.

    It reaches only code that looks the functions up in their modules, and not code that imported them by name earlier.
    """
    _redirect()
    _thread.generators = {random: python, np.random: numpy}
    try:
        yield
    finally:
        del _thread.generators


@functools.cache
def _redirect() -> None:
    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in module.__all__:
            if hasattr(kind, name):
                setattr(module, name, _redirected(module, name, getattr(module, name)))


def _redirected(module: ModuleType, name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(shared)
    def draw(*arguments: Any, **options: Any) -> Any:
        own = getattr(_thread, "generators", None)
        return (getattr(own[module], name) if own else shared)(*arguments, **options)

    draw.__self__ = getattr(shared, "__self__", None)  # type: ignore[attr-defined]
    return draw
