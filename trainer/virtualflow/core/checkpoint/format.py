"""A checkpoint file: an uncompressed zip of `manifest.json` and one raw buffer for each array.

The manifest holds the format version, the tree (see `core.codec`) and the number of buffers. The zip's own CRCs
reveal damage. In place of that number, format 1 has each buffer's SHA-256, which took longer than writing the file.
Format 3 is laid out like 2, but its journal may refer to files in the job's archive. Format 4 may also name
arrays in `frozen/`. Format 5 is laid out like 4, but a call's state holds more, which earlier releases would pass over,
and the journal's older records may be in the archive.
"""

import contextlib
import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any, cast

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError

FORMAT = 5
MANIFEST = "manifest.json"


class Corrupt(ValueError):
    """A file is damaged, or is not in this format."""


def write(file: io.BufferedIOBase, tree: Tree) -> None:
    outline, buffers = codec.encode(tree)
    with zipfile.ZipFile(file, "w") as archive:
        for index, buffer in enumerate(buffers):
            with archive.open(f"buffers/{index}", "w", force_zip64=True) as entry:
                entry.write(buffer)
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "tree": outline, "buffers": len(buffers)}))


def read_outline(file: io.BufferedIOBase, checks_all: bool = False) -> Tree:
    """Returns the tree with None for each array. It reads only the manifest, unless `checks_all` has it check CRCs."""
    try:
        with _opened(file) as archive:
            if checks_all and (name := archive.testzip()):
                raise ValueError(f"{name} has another checksum than was written")
            return codec.decode(json.loads(archive.read(MANIFEST))["tree"], None)
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError, RuntimeError) as error:
        raise Corrupt(str(error) or type(error).__name__) from None


def read(data: bytes) -> Tree:
    """Returns the tree. It takes bytes and not a file, so that failing storage is never mistaken for damage."""
    try:
        with _opened(io.BytesIO(data)) as archive:
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT:
                raise FatalError(
                    f"The checkpoint has format {manifest['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade VirtualFlow.",
                    reason="CheckpointTooNew",
                )
            hashed = manifest["format"] == 1
            count = len(manifest["sha256"]) if hashed else manifest["buffers"]
            buffers = [bytearray(archive.read(f"buffers/{index}")) for index in range(count)]
        if hashed and [hashlib.sha256(buffer).hexdigest() for buffer in buffers] != manifest["sha256"]:
            raise ValueError("a checksum does not match")
        return codec.decode(manifest["tree"], _UsedOnce(buffers))
    except (FatalError, MemoryError):
        raise
    except Exception as error:  # A damaged zip raises almost anything.
        raise Corrupt(str(error) or type(error).__name__) from None


@contextlib.contextmanager
def _opened(file: io.BufferedIOBase) -> Iterator[zipfile.ZipFile]:
    """Refuses a zip whose entries would take more memory than its own size, before reading any."""
    size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"its entry {entry.filename[:80]!r} is compressed, which VirtualFlow never does")
            if entry.header_offset < 0 or (size := size - max(entry.file_size, entry.compress_size)) < 0:
                raise ValueError("its entries claim more bytes than it has")
        yield archive


class _UsedOnce(list[bytearray]):
    """Hands out each buffer once, so that a small file cannot fill memory by naming one buffer many times."""

    def __getitem__(self, index: Any) -> Any:
        if (buffer := super().__getitem__(index)) is None:
            raise ValueError(f"it uses buffer {index} twice")
        self[index] = cast(bytearray, None)
        return buffer
