"""The global generators of a script whose loop is running."""

import contextlib
from collections.abc import Iterator

from virtualflow.backends.torch.generators import defaults_of_torch
from virtualflow.core.streams import GLOBAL_GENERATORS, Stream, globals_kept


def seed_globals(stream: Stream) -> None:
    """Seeds them all. Done in each iteration, it keeps the draws of chief-only code from setting a worker apart."""
    high, low = stream.at("torch").key()
    with GLOBAL_GENERATORS:
        stream.seed_globals()
        for generator in defaults_of_torch():
            generator.manual_seed(high << 31 | low)


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Puts them back afterwards, so that the script goes on to draw the same numbers as on a worker that skips this."""
    states = [(generator, generator.get_state()) for generator in defaults_of_torch()]
    try:
        with globals_kept():
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)
