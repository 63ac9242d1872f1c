"""Setting `vf.output_dir()` back along with an audited job, so that no file made from wrong weights stays in it.

Each checkpoint of such a job lists the folder's files. What differs from the list moves to `void/`.
"""

import contextlib
from pathlib import Path

import xxhash

from virtualflow.core.checkpoint.store import Store, checkpoint_names, read_newest
from virtualflow.core.codec import Tree
from virtualflow.core.output.output_copy import FileVersion, pieces_of
from virtualflow.core.output.uploads import INDEX
from virtualflow.core.storage.folder import Folder, copy_file, fetch_missing

VOID_FOLDER = "void"
DISPUTED = "disputed"
"""This file is in `void/` from an audit's mismatch until the output is set back, since a job may fail in between."""
KEPT_BYTES = 64 << 20
"""The most bytes of output files that a checkpoint holds."""


def latest_files(versions: dict[str, FileVersion], room: int) -> dict[str, FileVersion]:
    """Returns the newest versions that fit into `room` bytes together."""
    latest = {}
    for name in sorted(versions, key=versions.__getitem__, reverse=True):
        if versions[name].size <= room:
            latest[name], room = versions[name], room - versions[name].size
    return latest


def list_output(folder: Path, versions: dict[str, FileVersion]) -> Tree:
    """Returns a checkpoint's `output`. It holds the latest files whole, since those are the next to be overwritten."""
    files = {name: version for name, version in versions.items() if version.is_file}
    contents = {}
    for name in latest_files(files, KEPT_BYTES):
        with contextlib.suppress(OSError), (folder / name).open("rb") as file:
            contents[name] = file.read(files[name].size)
    return {"files": {name: [each.size, each.checksum] for name, each in files.items()}, "contents": contents}


def note_dispute(store: Store) -> None:
    """Marks the job's latest output files as possibly wrong."""
    with (store.folder / VOID_FOLDER).create(DISPUTED) as file:
        file.write(b"An audit has found results that differ, so the latest output files may be wrong.\n")


def inherit(job_folder: Folder, target: Path) -> None:
    """Copies an earlier job's output. If that job ended in a dispute, it copies what the last checkpoint lists."""
    source, folder = job_folder / "output", Folder(str(target))
    if DISPUTED not in (job_folder / VOID_FOLDER).names():
        return fetch_missing(source, target)
    listed = read_newest(job_folder / "checkpoints", lambda warning: None, spares_frozen=True).get("output")
    for file, (size, checksum) in listed["files"].items() if listed else ():
        if not (target / file).exists():
            has_only_grown = source.stamp(file) and _checksum_of_start(source, file, size)[0] == checksum
            _bring_back(source if has_only_grown else None, folder, file, listed)


def rewind(store: Store) -> list[str]:
    """Sets the output back to the job's last rollback, once, and returns the files that it could not bring back.

    Every worker calls this before its script can write, and several may do so at once. No script writes until one of
    them has finished.
    """
    if not store.storage.rollbacks:
        return []
    name = f"rollback-{store.storage.rollbacks[-1].first_worker}"
    output, void, mark = store.folder / "output", store.folder / VOID_FOLDER, f"{name}.done"
    if mark in void.names():
        return []
    stamps, listed = output.stamps(), _listed_files(store)
    if mark in void.names():  # Another worker has just finished, so the listing may have the script's new files.
        return []
    lost = []
    for file, stamp in stamps.items() if listed else ():
        size, checksum = listed["files"].get(file, (0, None))
        with contextlib.suppress(FileNotFoundError):
            start, has_more = _checksum_of_start(output, file, size)
            if (start == checksum and not has_more) or output.stamp(file) != stamp:
                continue
            copy_file(output, void / name, file)
            if output.stamp(file) != stamp:
                continue
            if not _bring_back(void / name if start == checksum else None, output, file, listed):
                output.remove(file)
                lost += [file] * bool(checksum)
    for file in sorted(listed["files"].keys() - stamps.keys()) if listed else ():  # The script had removed it since.
        if not output.stamp(file):
            _bring_back(None, output, file, listed)
    void.remove(DISPUTED)
    store.folder.remove(INDEX)
    with void.create(mark) as target:
        target.write(b"The output was set back. The folder of this name holds what was taken out of it.\n")
    return lost


def _bring_back(longer: Folder | None, target: Folder, file: str, listed: Tree) -> bool:
    """Writes a file as it is listed, from the checkpoint or a copy that begins with it. Returns whether it could."""
    if file in listed["contents"]:
        with target.create(file) as writer:
            writer.write(listed["contents"][file])
    elif longer:
        with longer.open(file) as reader, target.create(file) as writer:
            writer.writelines(pieces_of(reader, listed["files"][file][0]))
    return file in listed["contents"] or bool(longer)


def _listed_files(store: Store) -> Tree:
    """Returns the list of files in the checkpoint that the job goes back to, or None if that has no list."""
    folder = store.folder / "checkpoints"
    if not checkpoint_names(folder, store.is_void):
        return {"files": {}, "contents": {}}
    return read_newest(folder, lambda warning: None, is_void=store.is_void, spares_frozen=True).get("output")


def _checksum_of_start(folder: Folder, name: str, size: int) -> tuple[str, bool]:
    """Returns the checksum of the file's first `size` bytes, and whether the file is longer."""
    digest = xxhash.xxh3_128()
    with folder.open(name) as file:
        for piece in pieces_of(file, size):
            digest.update(piece)
        return digest.hexdigest(), bool(file.read(1))
