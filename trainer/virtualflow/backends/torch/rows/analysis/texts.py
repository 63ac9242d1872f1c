"""Noticing that a function reads the strings of a batch, such as the name of each row's task.

What Python computes from them can be the same in both traces, as the share of rows with one name is, and yet differ
from node to node. Most batches' strings are only ids or paths, which the function leaves alone.
"""

from collections.abc import Callable
from typing import Any

_READS = "__eq__", "__ne__", "__lt__", "__gt__", "__hash__", "__len__", "__contains__", "__getitem__", "__iter__"


def with_watched_texts(tell: Callable[[], None], leaf: Any) -> Any:
    """Returns a list or a tuple with strings in it that call `tell` when they are read, or any other leaf as it is."""
    if type(leaf) not in (list, tuple) or str not in map(type, leaf):
        return leaf

    def telling(name: str) -> Callable[..., Any]:
        def method(*arguments: Any, **options: Any) -> Any:
            tell()
            return getattr(str, name)(*arguments, **options)

        return method

    names = *_READS, *(name for name in vars(str) if not name.startswith("_"))
    text = type("Text", (str,), {name: telling(name) for name in names})
    return type(leaf)(text(each) if type(each) is str else each for each in leaf)
