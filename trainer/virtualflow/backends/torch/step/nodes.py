"""The context in which a script's function runs for one virtual node: its random numbers, and its errors."""

import functools
import random
import re
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

import numpy as np

from virtualflow.backends.torch import gpu_setup
from virtualflow.backends.torch.generators import defaults_of_torch, seed, set_state, state_of
from virtualflow.backends.torch.internals import compiler
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.global_random import generators_of_thread
from virtualflow.core.own_code import innermost_line
from virtualflow.core.streams import Stream

NUMPY_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined]

_spare_bit_generators: list[np.random.BitGenerator] = []


class NodeContext:
    """Surrounds the runs of a function for some virtual nodes, one after another.

    At the end all generators are as they were, however many nodes this worker has run.
    """

    def __init__(self, stream: Stream, own_generators: Mapping[str, Any] = {}) -> None:
        """`stream` must differ for each step and call. `own_generators` are the script's, by name."""
        self._stream = stream
        self._own = own_generators
        self._of_step = stream.key()[0]
        self._of_torch = defaults_of_torch()

    def __enter__(self) -> Self:
        compiler.fix_compilation()
        gpu_setup.stop_benchmarking()
        self._states = [(each, state_of(each)) for each in (*self._of_torch, random, *self._own.values())]
        # Lending NumPy another bit generator costs far less than copying its state out and back in.
        self._numpy = _swap_bit_generator(
            _spare_bit_generators.pop() if _spare_bit_generators else np.random.MT19937(0)
        )
        return self

    def node(self, node: int) -> AbstractContextManager[None]:
        """Surrounds a run. It seeds every generator from the step and the node.

        A single number from `random` or `numpy.random` is a choice for the whole batch, so all nodes draw the same.
        """
        stream = self._stream.at(node)
        random.seed(self._of_step)
        of_numpy, of_torch = stream.key()  # They have the same algorithm, so they need different seeds.
        NUMPY_GENERATOR.seed(of_numpy)
        for generator in self._of_torch:
            generator.manual_seed(of_torch)
        for name, generator in self._own.items():
            seed(generator, (self._stream if isinstance(generator, random.Random) else stream).at("own", name))
        return generators_of_thread(None, _NumpyDraws(self._stream))

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        _spare_bit_generators.append(_swap_bit_generator(self._numpy))
        for generator, state in self._states:
            set_state(generator, state)
        if isinstance(error, Exception) and (advice := _explain(error)):
            raise refusal(advice, error) from error
        if compiler.has_compiled_dynamically() and not error:
            raise refusal(
                "torch.compile(dynamic=True) tunes its kernels to the first shapes that a process sees, so workers "
                "would get different bits. Leave that argument out, or give up equal bits with vf.init(exact=False)."
            )


class _NumpyDraws:
    """Stands in for NumPy's global generator. Arrays come from that, and single values from the step's stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @functools.cached_property
    def _of_step(self) -> np.random.RandomState:
        return np.random.RandomState(self._stream.key())

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def draw(*arguments: Any, **options: Any) -> Any:
            drawn = getattr(NUMPY_GENERATOR, name)(*arguments, **options)
            if drawn is None or isinstance(drawn, np.ndarray) or name == "get_state":
                return drawn
            return getattr(self._of_step, name)(*arguments, **options)

        return draw


def _swap_bit_generator(new: np.random.BitGenerator) -> np.random.BitGenerator:
    """Gives NumPy's global generator another source of bits, and returns the one that it had."""
    module: Any = np.random  # Its stubs do not export these two functions.
    old: np.random.BitGenerator = module.get_bit_generator()
    module.set_bit_generator(new)
    return old


def refusal(message: str, cause: BaseException | None = None) -> FatalError:
    """Returns an error that begins with the script's own line: that of the cause, or else the one that is running."""
    frames = reversed(list(traceback.walk_tb(cause.__traceback__))) if cause else ()
    line = innermost_line(frames) or innermost_line(traceback.walk_stack(None))
    return FatalError(f"{line}: {message}" if line else message)


def _explain(error: Exception) -> str | None:
    """Returns what to do about an error that a plain loop would not have had."""
    text = str(error)
    if found := re.search(r"(\S+).*? does not have a deterministic implementation", text):
        return (
            f"The operation {found[1]} has no deterministic kernel on this device, so its bits would vary from run to "
            "run. Use another operation, or give up equal bits with vf.init(exact=False)."
        )
    if compiler.is_recompile_limit(error):
        return (
            "torch.compile has reached its limit of recompilations. It compiles for each shape, since other kernels "
            "would give a worker other bits. Pad the inputs to a few lengths, raise "
            "torch._dynamo.config.recompile_limit, or give up equal bits with vf.init(exact=False)."
        )
    if text.startswith("Trying to backward through the graph a second time"):
        return (
            "The loss depends on a tensor whose graph an earlier backward pass has freed. The function runs once for "
            "each virtual node, so compute that tensor within the function, or detach it."
        )
    return None
