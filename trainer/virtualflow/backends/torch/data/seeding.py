"""Runs the script's code that reads data with random numbers that follow from a position in the data."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from virtualflow.backends.torch import generators
from virtualflow.core.streams import GLOBAL_GENERATORS, Stream

T = TypeVar("T")


def _globals() -> list[Any]:
    """A dataset that keeps its examples on a GPU augments them with that GPU's generator."""
    return [*generators.defaults_of_torch(), random, np.random.random.__self__]  # type: ignore[attr-defined]


class Seeder:
    """Seeds the global generators, and those that `root` holds or uses, such as a dataset's `self.rng`."""

    def __init__(self, root: object = None, repeats: bool = True) -> None:
        """`repeats` says that the work may be run twice."""
        self._root = root
        self._repeats = repeats
        self._own: list[Any] | None = None if root is not None else []

    def seed(self, stream: Stream) -> None:
        """Call this only within `run`."""
        # This runs for each example, and NumPy takes one number far quicker than two. PyTorch needs another.
        of_numpy, of_torch = stream.key()
        random.seed(of_numpy << 31 | of_torch)
        np.random.seed(of_numpy)
        for generator in generators.defaults_of_torch():
            generator.manual_seed(of_torch)
        for number, generator in enumerate(self._own or ()):
            generators.seed(generator, stream.at("own", number))

    def run(self, work: Callable[[], T]) -> T:
        """Runs work that calls `seed`, and leaves all generators as they were."""
        is_first = self._own is None
        if self._own is None:
            self._own = generators.own_generators(self._root)
        with borrowed(self._own):
            result = work()
        # Some datasets make their generator when they are first read.
        if is_first and self._repeats and len(found := generators.own_generators(self._root)) > len(self._own):
            self._own = found
            return self.run(work)
        return result


class Draws:
    """Global generators for code that goes on from where it was, such as an iterator. They are seeded only once."""

    def __init__(self, stream: Stream) -> None:
        with borrowed():
            Seeder().seed(stream)
            self._generators = _globals()
            self._states = list(map(generators.state_of, self._generators))

    def run(self, work: Callable[[], T]) -> T:
        with borrowed():
            for generator, state in zip(self._generators, self._states, strict=True):
                generators.set_state(generator, state)
            result = work()
            self._states = list(map(generators.state_of, self._generators))
        return result


@contextlib.contextmanager
def borrowed(own: Sequence[Any] = ()) -> Iterator[None]:
    """Surrounds code that reads data, so that it makes no difference where in the script it runs."""
    with GLOBAL_GENERATORS, contextlib.ExitStack() as stack:
        for generator in (*_globals(), *own):
            stack.callback(generators.set_state, generator, generators.state_of(generator))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if (threads := torch.get_num_threads()) > 1:  # A loader process has one, and more would give other bits.
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield
