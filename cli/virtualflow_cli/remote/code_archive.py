"""Packs a folder of code into one archive."""

import gzip
import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from virtualflow_cli.remote.connection import ClusterError

MAX_BYTES = 100_000_000
MAX_FILES = 10_000
IGNORE_FILE = ".virtualflowignore"
ALWAYS_IGNORED = [".git", "__pycache__/", ".ipynb_checkpoints/", ".*_cache/", ".DS_Store", ".env"]
EMPTY = gzip.compress(bytes(tarfile.RECORDSIZE), mtime=0)

Rules = list[tuple[Path, GitIgnoreSpec]]
"""Each set of ignore rules comes with the folder that it applies to, the outermost first."""


def pack(folder: Path, needed: Iterable[Path] = ()) -> tuple[bytes, list[str]]:
    """Returns a .tar.gz, and the names of its files. Those that are `needed` go in even if they are ignored."""
    if not folder.is_dir():
        cure = "Give the folder that holds it" if folder.exists() else "Check its name"
        raise ClusterError(f"The code, {folder}, is not a folder. {cure}.", 0)
    sizes: dict[str, int] = {}
    for path in _files(folder, [(folder, GitIgnoreSpec.from_lines(ALWAYS_IGNORED))], (folder.resolve(),)):
        sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
        if len(sizes) > MAX_FILES:
            raise _too_much(folder, f"more than {MAX_FILES:,} files", sizes)
    if not sizes:
        raise ClusterError(f"{folder} has no file that is not ignored. Give the folder with your script.", 0)
    sizes |= {os.path.relpath(path, folder): path.stat().st_size for path in needed}
    if sum(sizes.values()) > MAX_BYTES:
        raise _too_much(folder, f"{sum(sizes.values()) / 1e6:,.1f} MB", sizes)

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for name, size in sizes.items():
            entry = tarfile.TarInfo(name)
            # The file must be readable by whichever user the pod gets.
            entry.size, entry.mode = size, 0o755 if os.access(folder / name, os.X_OK) else 0o644
            with (folder / name).open("rb") as file:
                archive.addfile(entry, file)
    return packed.getvalue(), list(sizes)


def _files(folder: Path, rules: Rules, entered: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the files that are not ignored. Links are followed, since what they lead to is not in the pod."""
    if own := next((path for path in (folder / IGNORE_FILE, folder / ".gitignore") if path.is_file()), None):
        lines = own.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in entered and not _is_generated(path):
            yield from _files(path, rules, (*entered, path.resolve()))


def _is_ignored(path: Path, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir()).include
        if verdict is not None:
            return verdict
    return False


def _is_generated(folder: Path) -> bool:
    """Returns whether this is a virtual environment, or the folder of a local job, which holds that job's key."""
    return any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta", ".run.lock"))


def _too_much(folder: Path, amount: str, sizes: dict[str, int]) -> ClusterError:
    largest = ", ".join(f"{name} ({sizes[name] / 1e6:.1f} MB)" for name in sorted(sizes, key=sizes.__getitem__)[:-4:-1])
    return ClusterError(
        f"The code in {folder} is {amount}. A job takes at most {MAX_BYTES // 10**6} MB and {MAX_FILES:,} files. "
        f"The largest: {largest}. List what the job does not need in {folder / IGNORE_FILE}, and read data from a "
        "volume or a bucket. That file takes the place of the .gitignore beside it, so start from a copy of that.",
        0,
    )
