"""Shows the chief's output while a local job runs. The logs have all of it, unchanged."""

import codecs
import contextlib
import re
import sys

from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import log_path
from virtualflow_cli.plain_text import ESCAPE_SEQUENCE, MARGIN, one_line
from virtualflow_cli.repeats import TRACEBACK, ShownLines

OUR_LINES = ("[virtualflow]", "digest:")
_PIECE = re.compile(r"[^\r\n]*[\r\n]|[^\r\n]+")


class OutputFilter:
    """Takes the escape codes out of a stream, and puts a margin before each line that starts like one of ours."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._undecided = ""
        self._in_line = False

    def feed(self, data: bytes) -> str:
        text, self._undecided = self._undecided + ESCAPE_SEQUENCE.sub("", self._decoder.decode(data)), ""
        return "".join(map(self._show, _PIECE.findall(text)))

    def end_line(self) -> str:
        rest = f"{self._undecided}\n" if self._undecided or self._in_line else ""
        self._undecided, self._in_line = "", False
        return rest

    def _show(self, piece: str) -> str:
        body = piece.rstrip("\r\n")
        shown = "\t".join(map(one_line, body.split("\t"))) + piece[len(body) :]
        if not self._in_line:
            if shown.startswith(OUR_LINES):
                shown = MARGIN + shown
            elif any(start.startswith(shown) for start in OUR_LINES):
                self._undecided = shown
                return ""
        self._in_line = body == piece
        return shown


class ChiefEcho:
    """Copies the chief's log to standard output as it grows, but no traceback that has been shown already."""

    def __init__(self, folder: JobFolder, shown: ShownLines) -> None:
        self._shown = shown
        self._folder = folder
        self._filter = OutputFilter()
        self._positions: dict[int, int] = {}
        self._traceback = ""
        """A traceback waits here for one call, by when all of it has been logged."""

    def show(self, worker: int) -> None:
        """Prints what the worker has logged since the last call."""
        with contextlib.suppress(OSError), log_path(self._folder, worker).open("rb") as log:
            # A chief that takes over has printed the same as the last one, up to now.
            log.seek(self._positions.get(worker, log.seek(0, 2) if self._positions else 0))
            text = self._filter.feed(log.read())
            self._positions[worker] = log.tell()
            if self._traceback:
                self._end_traceback(text)
                return
            plain, header, rest = text.partition(f"{TRACEBACK}\n")
            self._traceback = header + rest
            self._shown.note(plain)
            _print(plain)

    def end_line(self) -> None:
        """Ends an unfinished line, so that the command's next message starts on a line of its own."""
        with contextlib.suppress(OSError):
            self._end_traceback(self._filter.end_line())

    def _end_traceback(self, rest: str) -> None:
        text, is_traceback, self._traceback = self._traceback + rest, bool(self._traceback), ""
        if not (is_traceback and self._shown.has(text)):
            self._shown.note(text)
            _print(text)


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
