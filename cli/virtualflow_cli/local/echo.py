"""Shows the chief's output while a local job runs. The logs have all of it, unchanged."""

import codecs
import contextlib
import re
import sys

from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import log_path
from virtualflow_cli.plain_text import MARGIN, one_line

OUR_LINES = ("[virtualflow]", "digest:")
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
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
    """Copies the chief's log to standard output as it grows."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._filter = OutputFilter()
        self._positions: dict[int, int] = {}

    def show(self, worker: int) -> None:
        """Prints what the worker has logged since the last call."""
        with contextlib.suppress(OSError), log_path(self._folder, worker).open("rb") as log:
            # A chief that takes over has printed the same as the last one, up to now.
            log.seek(self._positions.get(worker, log.seek(0, 2) if self._positions else 0))
            data = log.read()
            self._positions[worker] = log.tell()
            _print(self._filter.feed(data))

    def end_line(self) -> None:
        """Ends an unfinished line, so that the command's next message starts on a line of its own."""
        with contextlib.suppress(OSError):
            _print(self._filter.end_line())


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
