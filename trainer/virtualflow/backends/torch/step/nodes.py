"""The context in which a script's function runs for one virtual node: its random numbers, and its errors."""

import random
import re
import traceback
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from virtualflow.backends.torch import gpu_setup
from virtualflow.backends.torch.generators import defaults_of_torch, seed, set_state, state_of
from virtualflow.backends.torch.internals import compiler
from virtualflow.core.errors import FatalError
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

    def seed(self, node: int, has_whole_batch: bool = False) -> None:
        """Seeds every generator before a run: PyTorch's from the step and the node, and the others from the step.

        What Python and NumPy draw is a choice for the whole batch, so all nodes draw the same. A function that makes
        an array of theirs into rows is given the whole batch. A node that has a batch of its own draws its own.
        """
        stream = self._stream.at(node)
        of_batch = stream if has_whole_batch else self._stream
        random.seed(number := stream.key()[0] if has_whole_batch else self._of_step)
        NUMPY_GENERATOR.seed(number)
        for generator in self._of_torch:
            generator.manual_seed(stream.key()[1])
        for place, generator in enumerate(self._own.values()):
            seed(generator, (stream if isinstance(generator, torch.Generator) else of_batch).at("own", place))

    def states(self) -> list[tuple[Any, Any]]:
        """Returns where all generators are, for a node that lets another run in the middle of its own run."""
        return [(each, state_of(each)) for each in (*self._of_torch, random, NUMPY_GENERATOR, *self._own.values())]

    def set_states(self, states: list[tuple[Any, Any]]) -> None:
        for generator, state in states:
            set_state(generator, state)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        _spare_bit_generators.append(_swap_bit_generator(self._numpy))
        for generator, state in self._states:
            set_state(generator, state)
        if isinstance(error, Exception) and (advice := _explain(error)):
            raise refusal(advice, error) from error
        if compiler.has_compiled_dynamically() and not error:
            raise refusal(
                "With dynamic=True or mark_dynamic, torch.compile tunes its kernels to the first shapes that a process "
                "sees, so workers would get different bits. Leave that out, or give up equal bits with "
                "vf.init(exact=False)."
            )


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
