"""Telling the script's own code from that of installed libraries."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType, FunctionType

_NOT_OWN = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")
_WARM_PROCESS = os.path.join("virtualflow_cli", "local", "warm", "server.py")
"""It runs the script in a forked worker, and lies outside `site-packages` if VirtualFlow is installed as editable."""
_generated_markers: list[str] = []


def note_generated_files(marker: str) -> None:
    """Lets a back end say that its framework rewrites functions into files with `marker` in their paths."""
    _generated_markers.append(marker)
    is_own_file.cache_clear()


def _is_generated(path: str) -> bool:
    return any(marker in path for marker in _generated_markers)


@functools.cache
def is_own_file(path: str) -> bool:
    """Tells whether the script's author wrote this file, and not Python, VirtualFlow or an installed library."""
    installed = {"site-packages", "dist-packages"} & set(path.split(os.sep))
    return not (installed or path.startswith(_NOT_OWN) or path.endswith(_WARM_PROCESS) or _is_generated(path))


def is_own_function(function: FunctionType) -> bool:
    """Tells whether the script's author wrote this function. One that a framework has rewritten keeps its globals."""
    if function.__code__.co_name == "__annotate__":  # From 3.14 on, Python makes one for each annotated class.
        return False
    path = function.__code__.co_filename
    return is_own_file(function.__globals__.get("__file__", "") if _is_generated(path) else path)


def own_file(module: str) -> str | None:
    """Returns the source file of an imported module if the script's author wrote it, and otherwise None."""
    if module.startswith("virtualflow_"):
        return None
    # `getattr` would load a module that is imported lazily.
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) and is_own_file(path) else None


def innermost_line(stack: Iterable[tuple[FrameType, int]]) -> str | None:
    """Returns the script's own innermost line, such as `train.py:42`. The stack begins with its innermost frame."""
    lines = ((frame.f_code.co_filename, line) for frame, line in stack)
    return next((f"{os.path.basename(path)}:{line}" for path, line in lines if is_own_file(path)), None)
