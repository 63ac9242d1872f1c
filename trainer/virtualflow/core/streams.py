"""Random streams, in which every draw is a function of the seed and a position, never of a worker's history."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from virtualflow.core.internals.global_random import generators_of_thread

GLOBAL_GENERATORS = threading.RLock()
"""A thread that reads data holds this lock while it has borrowed `random` and `numpy.random`."""


@dataclass(frozen=True)
class Stream:
    """A source of randomness, named by a path: the seed, then the call, the purpose and so on."""

    path: tuple[int | str, ...]

    def at(self, *position: int | str) -> "Stream":
        """Returns an independent stream whose path goes on with `position`."""
        return Stream((*self.path, *position))

    def key(self) -> tuple[int, int]:
        """Returns two numbers of 31 bits, from which a framework's generator or stateless operation can be seeded."""
        name = "/".join(map(str, self.path)).encode()
        bits = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little")
        return bits & 0x7FFFFFFF, bits >> 33

    def permutation(self, size: int) -> NDArray[np.int64]:
        # Unlike `Generator`, `RandomState` promises the same numbers in every NumPy release.
        return np.random.RandomState(self.key()).permutation(size)

    def seed_globals(self) -> None:
        for_python, for_numpy = self._global_seeds()
        random.seed(for_python)
        np.random.seed(for_numpy)

    def _global_seeds(self) -> tuple[int, tuple[int, int]]:
        first, second = self.key()
        return first << 31 | second, (first, second)

    def as_globals_of_thread(self) -> AbstractContextManager[None]:
        """Gives this thread the same numbers as `as_globals` would, while other threads draw theirs."""
        for_python, for_numpy = self._global_seeds()
        return generators_of_thread(random.Random(for_python), np.random.RandomState(for_numpy))

    @contextmanager
    def as_globals(self) -> Iterator[None]:
        """Makes `random` and `numpy.random` draw from this stream, for users' code that reads data."""
        with GLOBAL_GENERATORS, globals_kept():
            self.seed_globals()
            yield


def globals_state() -> object:
    """Returns a value that changes with every draw from `random` or `numpy.random`."""
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


@contextmanager
def globals_kept() -> Iterator[None]:
    """Puts `random` and `numpy.random` back afterwards into the state that they have now."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
