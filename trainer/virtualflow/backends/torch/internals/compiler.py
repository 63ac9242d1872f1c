"""Private names of `torch.compile`: the settings that make its kernels a function of their inputs alone."""

import functools
import importlib
import sys
from typing import Any

import torch

RECOMPILE_LIMIT = 256

_dynamic: list[bool] = []


def fix_compilation() -> None:
    """Makes `torch.compile` compile for each shape, and fail where it would fall back to eager kernels.

    Kernels for dynamic shapes are tuned to the first shape that a process has seen, and eager ones round otherwise, so
    with either the bits would depend on a worker's past. It does nothing until the compiler has been imported, or if
    determinism is off.
    """
    if "torch._dynamo" in sys.modules and torch.are_deterministic_algorithms_enabled():
        _configure()
        if _note_dynamic_shapes not in torch._dynamo.callback_handler.start_callbacks:  # A reset removes it.
            torch._dynamo.on_compile_start(_note_dynamic_shapes)


@functools.cache
def _configure() -> None:
    config = torch._dynamo.config
    config.automatic_dynamic_shapes = False
    config.suppress_errors = False
    config.fail_on_recompile_limit_hit = True
    config.recompile_limit = max(config.recompile_limit, RECOMPILE_LIMIT)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, 16 * RECOMPILE_LIMIT)
    _watch_marked_inputs()


def _watch_marked_inputs() -> None:
    """Notes when an input has an axis that `mark_dynamic` or `maybe_mark_dynamic` has marked.

    It assumes that these leave the attributes below, and that each input passes through `_automatic_dynamic`.
    """
    builder: Any = importlib.import_module("torch._dynamo.variables.builder")
    choose_axes = builder._automatic_dynamic

    def noting(tensor: Any, *arguments: Any, **options: Any) -> Any:
        is_marked = any(getattr(tensor, f"_dynamo_{kind}_indices", None) for kind in ("dynamic", "weak_dynamic"))
        if is_marked and torch.are_deterministic_algorithms_enabled():
            _dynamic.append(True)
        return choose_axes(tensor, *arguments, **options)

    builder._automatic_dynamic = noting


def _note_dynamic_shapes(_: object) -> None:
    """It assumes that `dynamic=True` turns this setting off for as long as its function runs."""
    if torch.are_deterministic_algorithms_enabled() and not torch._dynamo.config.assume_static_by_default:
        _dynamic.append(True)


def has_compiled_dynamically() -> bool:
    """Returns whether code has been compiled with `dynamic=True` or a marked axis since this was last asked."""
    found = bool(_dynamic)
    _dynamic.clear()
    return found


def is_recompile_limit(error: BaseException) -> bool:
    """Returns whether the compiler has raised this error at its limit of recompilations."""
    return type(error).__name__ == "FailOnRecompileLimitHit"
