"""A checkpoint file: an uncompressed zip of `manifest.json` and one raw buffer for each array.

The manifest holds the format version, the tree (see `virtualflow.codec`) and the number of buffers. The zip's own CRCs
reveal damage. In place of that number, format 1 has each buffer's SHA-256, which took longer than writing the file.
Format 3 is laid out like 2, but its journal may refer to files in the job's archive. Format 4 may also name
arrays in `frozen/`. Format 5 is laid out like 4, but a call's state holds more, which earlier releases would pass over.
"""

import hashlib
import io
import json
import zipfile

from virtualflow import codec
from virtualflow.codec import Tree
from virtualflow.errors import FatalError

FORMAT = 5
MANIFEST = "manifest.json"


class Corrupt(Exception):
    pass


def write(file: io.BufferedIOBase, tree: Tree) -> None:
    outline, buffers = codec.encode(tree)
    with zipfile.ZipFile(file, "w") as archive:
        for index, buffer in enumerate(buffers):
            with archive.open(f"buffers/{index}", "w", force_zip64=True) as entry:
                entry.write(buffer)
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "tree": outline, "buffers": len(buffers)}))


def read_outline(file: io.BufferedIOBase) -> Tree:
    """The tree with None for each array, which takes little reading."""
    try:
        with zipfile.ZipFile(file) as archive:
            return codec.decode(json.loads(archive.read(MANIFEST))["tree"], None)
    except (zipfile.BadZipFile, ValueError, KeyError) as error:
        raise Corrupt(str(error)) from None


def read(data: bytes) -> Tree:
    """Takes bytes, not a file, so that failing storage cannot be mistaken for a corrupt checkpoint."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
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
        return codec.decode(manifest["tree"], buffers)
    except (FatalError, MemoryError):
        raise
    except Exception as error:  # A damaged zip raises almost anything.
        raise Corrupt(str(error) or type(error).__name__) from None
