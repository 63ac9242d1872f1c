"""Uploading `vf.output_dir()` to an object store, and downloading it.

`output.json` beside the stored folder says which version each stored file has. It is only a hint: an entry counts while
the store's own stamp on the file is the one that it has noted. This is output index format 1.
"""

import contextlib
import json
from collections.abc import Iterator
from functools import partial

from virtualflow.core.output.output_copy import REMOVED, FileVersion, OutputCopy, pieces_of
from virtualflow.core.storage.folder import Folder, copy_file, is_below

INDEX = "output.json"
FORMAT = 1
SPARES = "output-spares"
"""Files in this folder are named by their checksums, so no late upload can replace one with other contents."""

Index = dict[str, tuple[FileVersion, str | None]]
"""The version and the store's stamp of each file, by name."""


class Uploads:
    """Keeps a worker's copy and the folder at a URL in step."""

    def __init__(self, job_folder: Folder, copy: OutputCopy) -> None:
        self.is_stopped = False
        """Once this is set, nothing more is uploaded."""
        self._job_folder, self._stored, self._copy = job_folder, job_folder / "output", copy

    def download(self) -> None:
        """Takes the stored files that are newer than the copy's."""
        stamps, index = self._stored.stamps(), self._read_index()
        known = {name: version for name, (version, stamp) in index.items() if stamp == stamps.get(name)}
        for name, version in self._copy.newer_in(known):
            if not self._copy.take(name, version, partial(stored_pieces, self._stored, name)):
                del known[name]
        own = self._copy.versions()
        for name in sorted(stamps.keys() - known.keys()):
            # The file may be an older one that was uploaded late, so the version that the index names outranks it.
            number = max(index[name][0].number - 1, 0) if name in index else 0
            if name not in own or own[name].number < number:
                self._copy.take_whole(name, number, stored_pieces(self._stored, name, 0))

    def upload(self, versions: dict[str, FileVersion]) -> dict[str, Exception]:
        """Tries every file, and returns the errors of those that are not stored."""
        stamps, index = self._stored.stamps(), self._read_index()
        before, failures = dict(index), {}
        # Removals come first, since a file may take a folder's place.
        for name, version in sorted(versions.items(), key=lambda item: (item[1].checksum != REMOVED, item[0])):
            stored, stamp = index.get(name, (None, None))
            is_there = stored and stored.checksum == version.checksum and stamp == stamps.get(name)
            if self.is_stopped or (stored and stored > version):
                continue
            try:
                index[name] = version, stamp if is_there else self._put(name, version, name in stamps)
            except Exception as error:
                failures[name] = error
        if index != before and not self.is_stopped:
            with contextlib.suppress(Exception), self._job_folder.create(INDEX) as file:
                file.write(json.dumps({"format": FORMAT, "files": index}).encode())
        return failures

    def store_spare(self, name: str, version: FileVersion) -> None:
        """Stores a copy of the file if it can. A spare is seldom needed, so no checkpoint should fail for it."""
        spares = self._job_folder / SPARES
        with contextlib.suppress(Exception), (self._copy.path / name).open("rb") as source:
            if not spares.stamp(version.checksum):
                with spares.create(version.checksum) as target:
                    target.writelines(pieces_of(source, version.size))

    def remove_spares(self) -> None:
        with contextlib.suppress(Exception):
            for name in (spares := self._job_folder / SPARES).names():
                spares.remove(name)

    def _put(self, name: str, version: FileVersion, exists: bool) -> str | None:
        if version.is_file:
            copy_file(Folder(str(self._copy.path)), self._stored, name)
            return self._stored.stamp(name)
        if exists:
            self._stored.remove(name)
        return None

    def _read_index(self) -> Index:
        with (
            contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError),
            self._job_folder.open(INDEX) as file,
        ):
            if (tree := json.loads(file.read()))["format"] == FORMAT:
                files = {name: (FileVersion(*version), stamp) for name, (version, stamp) in tree["files"].items()}
                return {name: entry for name, entry in files.items() if is_below(name)}
        return {}


def stored_pieces(folder: Folder, name: str, start: int) -> Iterator[bytes]:
    """Yields a stored file's bytes from an offset on, and nothing if the file is gone."""
    with contextlib.suppress(FileNotFoundError), folder.open(name) as file:
        file.seek(start)
        yield from pieces_of(file)
