"""Shows once what several workers print. They all run the same script, so most lines come from each of them."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from virtualflow_cli.output_lines import Line
from virtualflow_operator.reconcile.script_errors import in_one_line

TRACEBACK = "Traceback (most recent call last):"
MEMORY_SECONDS = 60
"""A line is news again this long after it was last shown, as when a new chief prints what the old one did."""
MAX_REMEMBERED = 100_000
MAX_TRACEBACK_LINES = 1000


class ShownLines:
    """Remembers what a reader has seen, so that a message need not quote a traceback that is just above it."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def note(self, text: str) -> None:
        if len(self._hashes) > MAX_REMEMBERED:
            self._hashes.clear()
        self._hashes |= _hashes_of(text)

    def has(self, text: str) -> bool:
        return _hashes_of(text) <= self._hashes

    def shorten(self, message: str) -> str:
        """Returns the message, with only the error's own line of a traceback that has been shown."""
        quoted = message.strip().partition("\n")[2]
        was_shown = "\n" in quoted and self.has(quoted.partition("\n")[2])  # Its first line may have been cut.
        self.note(quoted)
        return in_one_line(message.strip()) if was_shown else message


def _hashes_of(text: str) -> set[int]:
    return {hash(words) for line in text.splitlines() if (words := tuple(line.split()))}


@dataclass
class _Tally:
    """How often each worker has printed a text, and how often and when it was last shown."""

    printed: Counter[str] = field(default_factory=Counter)
    shown: int = 0
    time: float = 0


class Repeats:
    """Shows a line as often as the worker that prints it most, each time under the name of the first to get there.

    A traceback counts as one line, so that two different ones are both shown whole.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[int, _Tally] = OrderedDict()
        self._tracebacks: OrderedDict[int, _Tally] = OrderedDict()
        self._unfinished: dict[str, list[Line]] = {}
        self._shown = ShownLines()
        self._hidden = 0

    def left_out_of(self, lines: Iterable[Line], hint: str | None = None) -> Iterator[Line]:
        """Yields the lines without their repeats. If it has left out any, it ends with a remark that gives `hint`."""
        for line in lines:
            if line.worker is None:
                yield line._replace(text=self._shown.shorten(line.text))
            elif line.text == TRACEBACK or line.worker in self._unfinished:
                (frames := self._unfinished.setdefault(line.worker, [])).append(line)
                if len(frames) > MAX_TRACEBACK_LINES or (len(frames) > 1 and not line.text[:1].isspace()):
                    yield from self._if_new(line.worker, self._unfinished.pop(line.worker), self._tracebacks)
            else:
                self._forget()
                yield from self._if_new(line.worker, [line], self._lines)
        for worker, frames in self._unfinished.items():
            yield from self._if_new(worker, frames, self._tracebacks)
        if self._hidden and hint:
            yield Line(None, f"{self._hidden} line(s) that another worker had printed too are left out. {hint}")

    def _if_new(self, worker: str, lines: list[Line], tallies: OrderedDict[int, _Tally]) -> list[Line]:
        text = "\n".join(line.text for line in lines)
        tally = tallies.setdefault(hash(text), _Tally())
        tally.printed[worker] += 1
        if tally.printed[worker] <= tally.shown:
            self._hidden += len(lines)
            return []
        tally.shown, tally.time = tally.printed[worker], time.monotonic()
        tallies.move_to_end(hash(text))
        if len(tallies) > MAX_REMEMBERED:
            tallies.popitem(last=False)
        self._shown.note(text)
        return lines

    def _forget(self) -> None:
        while self._lines and time.monotonic() - next(iter(self._lines.values())).time > MEMORY_SECONDS:
            self._lines.popitem(last=False)
