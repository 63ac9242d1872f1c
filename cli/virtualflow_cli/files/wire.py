"""A `Source` at the other end of a stream. `python -m virtualflow_cli.files.wire` is that end, and runs in a pod.

Each request and each answer is a line of JSON. The answer to `read` has a line for each file, then the file's pieces,
each after a line with its size and the last one empty, and ends with a null. So a stream that is cut off is never taken
for a whole one.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from virtualflow_cli.files.source import PIECE_BYTES, Contents, FolderSource, Wanted

MAX_LINE_BYTES = 256 << 20


class RemoteSource:
    """A folder that the other end can read. Its methods raise `EOFError` if the stream ends."""

    def __init__(self, url: str, send: Callable[[bytes], object], answers: IO[bytes]) -> None:
        self._url, self._send, self._answers = url, send, answers

    def __truediv__(self, name: str) -> "RemoteSource":
        return RemoteSource(f"{self._url}/{name}", self._send, self._answers)

    def greet(self) -> None:
        """Returns once the other end has started."""
        self._ask("greet")

    def stamps(self) -> dict[str, str]:
        return dict(self._ask("stamps"))

    def read(self, wanted: list[Wanted]) -> Iterator[Contents]:
        header = self._ask("read", wanted)
        while header:
            yield Contents(header[0], header[1], self._pieces())
            header = self._receive()

    def checkpoint_steps(self) -> dict[str, int]:
        return dict(self._ask("checkpoint_steps"))

    def _pieces(self) -> Iterator[bytes]:
        while size := self._receive():
            if len(piece := self._answers.read(min(size, PIECE_BYTES))) != size:
                raise EOFError
            yield piece

    def _ask(self, method: str, wanted: list[Wanted] | None = None) -> Any:
        self._send(_line([method, self._url, wanted]))
        return self._receive()

    def _receive(self) -> Any:
        if not (line := self._answers.readline(MAX_LINE_BYTES)).endswith(b"\n"):
            raise EOFError
        return json.loads(line)


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answers requests until there are no more."""
    for method, url, wanted in map(json.loads, requests):
        if method == "read":
            for name, continues, pieces in FolderSource(url).read(wanted):
                answers.write(_line([name, continues]))
                answers.writelines(_line(len(piece)) + piece for piece in pieces)
                answers.write(_line(0))
        answers.write(_line(None if method in ("greet", "read") else getattr(FolderSource(url), method)()))
        answers.flush()


def _line(value: object) -> bytes:
    return f"{json.dumps(value)}\n".encode()


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
