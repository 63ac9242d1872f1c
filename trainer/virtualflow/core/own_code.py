"""Telling the script's own code from that of installed libraries."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType, FunctionType

_NOT_OWN = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")


@functools.cache
def is_own_file(path: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.split(os.sep))
    return not (installed or path.startswith(_NOT_OWN) or "__autograph_generated" in path)


def is_own_function(function: FunctionType) -> bool:
    """Also if AutoGraph has rewritten it, which leaves it its globals."""
    path = function.__code__.co_filename
    return is_own_file(function.__globals__.get("__file__", "") if "__autograph_generated" in path else path)


def own_file(module: str) -> str | None:
    """The source of an imported module, if it is the script or one of its author's."""
    if module.startswith("virtualflow_"):
        return None
    # Not `getattr`, which would load a module that is imported lazily.
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) and is_own_file(path) else None


def innermost_line(stack: Iterable[tuple[FrameType, int]]) -> str | None:
    """Such as `train.py:42`. The stack begins with its innermost frame."""
    lines = ((frame.f_code.co_filename, line) for frame, line in stack)
    return next((f"{os.path.basename(path)}:{line}" for path, line in lines if is_own_file(path)), None)
