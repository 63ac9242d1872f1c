"""Takes VirtualFlow's frames out of the tracebacks that a script sees, as Keras does with its own."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import NamedTuple, ParamSpec, TypeVar

from virtualflow.core.errors import FatalError
from virtualflow.core.own_code import is_own_file

FILTERING_VARIABLE = "VIRTUALFLOW_TRACEBACK_FILTERING"

P = ParamSpec("P")
T = TypeVar("T")


class Framework(NamedTuple):
    """What a back end adds to `frameworks`, so that its framework's part of a traceback is shortened too."""

    packages: set[str]
    """The packages through which we call the script's code."""
    is_filtering: Callable[[], bool] = lambda: True
    shorten_message: Callable[[BaseException], None] = lambda error: None


def _is_filtering() -> bool:
    return os.environ.get(FILTERING_VARIABLE) != "off"


frameworks = [Framework({*sys.stdlib_module_names, "tenacity"}, _is_filtering)]


def shorten(error: BaseException) -> None:
    """Removes our frames, and the framework's that we called, from an error and from those that led to it.

    A refusal says all in its message, so it keeps only the script's frames and does not show its cause.
    """
    if not all(framework.is_filtering() for framework in frameworks):
        return
    if isinstance(error, FatalError):
        error.__traceback__, error.__cause__ = _joined(filter(_is_scripts, _entries(error))), None
        return
    chain = [error]
    for each in chain:
        each.__traceback__ = _joined(_shown(each))
        for framework in frameworks:
            framework.shorten_message(each)
        earlier = filter(None, (each.__cause__, each.__context__))
        chain += [other for other in earlier if not any(other is known for known in chain)]


def with_short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps a public function, so that its errors are also short in a notebook, or where the script catches them."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except Exception as error:
            shorten(error)
            raise

    return call


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _shown(error: BaseException) -> Iterator[TracebackType]:
    """Yields the entries that remain. The last one always does, since it says where the error was raised."""
    is_hidden = False
    for entry in _entries(error):
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        is_frameworks = any(package in framework.packages for framework in frameworks) and not _is_scripts(entry)
        is_hidden = package == "virtualflow" or (is_hidden and is_frameworks)
        if not (is_hidden and entry.tb_next):
            yield entry


def _is_scripts(entry: TracebackType) -> bool:
    return is_own_file(entry.tb_frame.f_code.co_filename)


def _joined(entries: Iterable[TracebackType]) -> TracebackType | None:
    trace = None
    for entry in reversed(list(entries)):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
