"""A job's history for `virtualflow report`, in format 1: a list of entries with one JSON object on each line."""

import base64
import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from virtualflow_api.bounds import Count, Seconds
from virtualflow_api.model import Model

FORMAT = 1
MAX_UNPACKED_BYTES = 1 << 20

MarkKind = Literal["resize", "crash", "checkpoint", "audit"]


class Sample(Model):
    """The metrics and the speed at one step."""

    kind: Literal["sample"] = "sample"
    step: Count
    time: Seconds
    """The seconds since 1970."""
    metrics: dict[str, float] = Field(default_factory=dict)
    speed: float | None = None
    """The examples trained on in a second."""


class Shares(Model):
    """The mapping from this step on."""

    kind: Literal["shares"] = "shares"
    step: Count
    time: Seconds
    workers: list[Count]
    counts: list[Count]


class Mark(Model):
    """Something that happened to the job at a step."""

    kind: MarkKind
    step: Count
    time: Seconds
    message: str = ""
    pause_seconds: Seconds | None = None


class Spike(Model):
    """A step whose loss or gradient norm stood out from those before it."""

    kind: Literal["spike"] = "spike"
    step: Count
    of: Literal["loss", "gradient norm"]
    value: float | None = None
    """The value, or None if it was not finite."""
    usual: float | None = None


Entry = Sample | Shares | Mark | Spike
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def to_lines(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{entry.to_json()}\n" for entry in entries).encode()


def from_lines(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Yields the entries, and skips any line that a crash tore or whose kind a later release added."""
    for line in lines:
        with contextlib.suppress(ValidationError):
            yield _ENTRY.validate_json(line)


class History(Model):
    """A thinned history of steps, mappings, resizes, crashes, spikes and checkpoints, for `virtualflow report`."""

    version: int = FORMAT
    """The format of `entries`."""
    next_step: int = 0
    """The step from which the next sample is taken."""
    entries: str = ""
    """The entries as JSON lines, compressed with zlib and encoded in Base64."""

    def unpack(self) -> list[Entry]:
        """Returns the entries. Raises `ValueError` if they are damaged."""
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(self.entries), MAX_UNPACKED_BYTES)
        except zlib.error as error:
            raise ValueError(str(error)) from None
        return list(from_lines(data.splitlines()))

    @classmethod
    def pack(cls, entries: Iterable[Entry], next_step: int) -> "History":
        return cls(next_step=next_step, entries=base64.b64encode(zlib.compress(to_lines(entries))).decode())
