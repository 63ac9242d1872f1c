"""Saves, restores and seeds the random generators of Python, NumPy and PyTorch alike."""

import random
from typing import Any

import numpy as np
import torch

from virtualflow.core.state.generators import reachable
from virtualflow.core.streams import Stream

GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def defaults_of_torch() -> list[torch.Generator]:
    """Returns the CPU's default generator and each GPU's. A forked process has only the first."""
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def own_generators(root: object) -> list[Any]:
    """Returns the generators that `root` can reach, in a fixed order, without the global ones."""
    shared = torch.default_generator, random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
    found = (each for each in reachable(root) if issubclass(type(each), GENERATORS))
    return [each for each in found if each not in shared and not isinstance(each, random.SystemRandom)]


def state_of(generator: Any) -> Any:
    """Returns the state of one of the `GENERATORS`, or of the module `random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def seed(generator: Any, stream: Stream) -> None:
    high, low = stream.key()
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(high << 31 | low).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(high << 31 | low)).get_state(legacy=False))
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(high << 31 | low)
    else:
        generator.seed(high << 31 | low)
