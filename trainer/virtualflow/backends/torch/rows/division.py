"""How a function is divided among virtual nodes."""

import functools
import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from types import FrameType
from typing import NamedTuple

ANY_TOKEN_MEAN = "*"
"""The site of a function's only mean over tokens. It has no place, so it is found within compiled code too."""


class Way(StrEnum):
    """How the nodes get the whole batch's result."""

    APART = auto()
    """Each node runs the function by itself, and their results are weighted."""
    MEET = auto()
    """The nodes exchange their parts at each site, so that each ends with the whole batch's result."""
    WHOLE = auto()
    """One node takes all rows."""


class Form(StrEnum):
    """How a value on the whole batch follows from the nodes' values."""

    SUM = auto()
    MEAN = auto()
    """It is their mean, weighted by their rows."""
    TOKENS = auto()
    """It is their mean, weighted by the targets that `cross_entropy` or `nll_loss` has counted."""
    SELECTED = auto()
    """It is their mean, weighted by the elements that a mask has selected."""
    QUOTIENT = auto()
    """It is the sum of their dividends, over the sum of their divisors."""
    FLOOR = auto()
    """It is the sum of their counts, or else a least value, as in `count.clamp(min=1)`."""
    OFFSET = auto()
    """It is the sum of their counts, plus a constant, as in `count + 1e-8`."""
    EXTREME = auto()
    """It is the largest or the smallest of their values."""
    NORMALIZED = auto()
    """It is batch norm's output, for which they must share their means and variances."""
    SPREAD = auto()
    """It is a variance or a standard deviation."""
    SIZED = auto()
    """It is computed with a Python number that counts rows."""


class Site(NamedTuple):
    """A call of a PyTorch function at which a node must do something."""

    place: str
    """The function, the line that calls it, and how often that line has called it before."""
    form: Form
    powers: tuple[int, ...] = ()
    """For `SIZED`, the power of the number of rows to which each positional argument is proportional."""


@dataclass(frozen=True)
class Division:
    """What the analysis has decided. It holds no shapes, so it fits batches of any width."""

    way: Way
    form: Form = Form.SUM
    """For nodes that stay apart, how the loss follows from theirs."""
    count: str = ""
    """The place of the site that tells such a node its weight, if that does not follow from its rows."""
    sites: tuple[Site, ...] = ()
    counts_in_graph: bool = False
    """Whether the loss's autograd graph tells the count of tokens, which spares the nodes a mode."""
    feeds_back: bool = False
    """Whether rows are computed from a total, so that the nodes must meet in the backward pass too."""
    compiles: bool = False
    """Whether the function calls compiled code."""
    eager: bool = False
    """Whether that code must run uncompiled, because it holds a site."""
    cause: str = field(default="", compare=False)
    """What needs the whole batch, with the script's line."""

    def to_text(self) -> str:
        """Returns the form in which it travels between workers, and is kept in checkpoints."""
        return json.dumps({"version": 1, **asdict(self)})


@functools.lru_cache(256)
def from_text(text: str) -> Division | None:
    """Undoes `to_text`. It returns None for another version's, since a division can always be worked out again."""
    fields = json.loads(text)
    if fields.pop("version") != 1:
        return None
    fields["way"], fields["form"] = Way(fields["way"]), Form(fields["form"])
    fields["sites"] = tuple(Site(place, Form(form), tuple(powers)) for place, form, powers in fields["sites"])
    return Division(**fields)


class Places:
    """Names the calls of one run. A branch elsewhere in the function does not change a call's name."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def next(self, name: str, caller: FrameType) -> str:
        line = f"{name} {caller.f_code.co_qualname}:{caller.f_lineno}"
        number = self._counts[line] = self._counts.get(line, -1) + 1
        return f"{line}#{number}"
