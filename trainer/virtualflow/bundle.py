"""Packs folders into one tar stream, and unpacks it. `python -m virtualflow.bundle FOLDER FILE` writes one."""

import io
import shutil
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

_END = "."
"""The name of the last entry. Without one, a stream that is cut off between two files would look whole."""


def pack(file: IO[bytes], folders: Mapping[str, Path], files: Mapping[str, io.BytesIO]) -> None:
    """Writes the files of each folder under its name, and further `files`. A link to a file becomes that file."""
    with tarfile.open(fileobj=file, mode="w|", dereference=True) as archive:
        for name, folder in folders.items():
            for path in filter(Path.is_file, sorted(folder.rglob("*"))):
                archive.add(path, str(name / path.relative_to(folder)))
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = data.seek(0, io.SEEK_END)
            data.seek(0)
            archive.addfile(entry, data)
        archive.addfile(tarfile.TarInfo(_END))


def unpack(file: IO[bytes], folder: Path) -> None:
    """Makes only plain files, and only below `folder`. Raises `OSError` if the stream is not whole."""
    try:
        with tarfile.open(fileobj=file, mode="r|") as archive:
            for entry in archive:
                if entry.name == _END:
                    return
                extract(archive, entry, folder)
    except tarfile.TarError as error:
        raise OSError(f"the files were cut off or damaged: {error}") from None
    raise OSError("the files were cut off")


def extract(archive: tarfile.TarFile, entry: tarfile.TarInfo, folder: Path) -> Path:
    """Makes a plain file below `folder`, and refuses anything else. Python has filters for that only from 3.11.4 on."""
    name = PurePosixPath(entry.name)
    if name.is_absolute() or ".." in name.parts or not entry.isfile():
        raise OSError(f"{entry.name!r} is no plain file within the folder")
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        shutil.copyfileobj(archive.extractfile(entry), target)  # type: ignore[arg-type]
    return path


if __name__ == "__main__":
    with open(sys.argv[2], "wb") as bundle:
        pack(bundle, {"": Path(sys.argv[1])}, {})
