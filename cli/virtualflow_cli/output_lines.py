"""Prints a job's output line by line, with the command's own remarks between the lines."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from virtualflow_cli.plain_text import ESCAPE_SEQUENCE, one_line, with_margin


class Line(NamedTuple):
    """One line that a worker printed, or a remark of the command's own."""

    worker: str | None
    """This is None for a remark of the command's own."""
    text: str
    warning: bool = False

    @classmethod
    def printed_by(cls, worker: str, data: bytes) -> "Line":
        """Cleans up a worker's line.

        If it was drawn again and again, as a progress bar is, the last version is kept.
        """
        text = ESCAPE_SEQUENCE.sub("", data.decode(errors="replace")).rstrip("\r\n\b")
        return cls(worker, "\t".join(map(one_line, re.split("[\r\b]", text)[-1].split("\t"))))

    @property
    def shown(self) -> str:
        if self.worker is not None:
            return f"[{one_line(self.worker)}] {self.text}"
        return with_margin(f"[virtualflow] {'warning: ' * self.warning}{self.text}")


def say(text: str) -> None:
    """Prints a remark of the command's own to standard error."""
    print_lines([Line(None, text)])


def warn(text: str) -> None:
    print_lines([Line(None, text, warning=True)])


def tell(line: Line) -> None:
    print_lines([line])


def print_lines(lines: Iterable[Line]) -> None:
    for line in lines:
        stream = sys.stderr if line.worker is None else sys.stdout
        stream.buffer.write(f"{line.shown}\n".encode())
        stream.buffer.flush()
