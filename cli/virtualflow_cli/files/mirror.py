"""Keeps a folder on this machine in step with a `Source`."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click

from virtualflow.core.storage.folder import is_below
from virtualflow_api.atomic_file import atomic_write
from virtualflow_cli.files.source import Contents, Source, Wanted, checksum_of_start

LARGE_BYTES = 10_000_000
"""After the first update, only one that adds this much gets a progress bar."""


class Mirror:
    """Copies what has changed. It removes only a file that it has copied itself, and that nobody has changed since.

    A file that has only grown is appended to, because TensorBoard keeps its files open. Any other is replaced whole.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stamps: dict[str, str] = {}
        """The source's stamp for each file that is up to date here."""
        self._written: dict[str, tuple[int, ...] | None] = {}
        """The signature of each file that this mirror has written, as it left it."""

    @property
    def has_files(self) -> bool:
        return bool(self._stamps)

    @property
    def summary(self) -> str:
        unchanged = len(self._stamps.keys() - self._written.keys())
        return f"Wrote {len(self._written)} file(s) to {self.folder}" + f", and {unchanged} were unchanged" * bool(
            unchanged
        )

    def update(self, source: Source, is_wanted: Callable[[str], bool] = bool) -> None:
        """Brings the folder up to date. If standard error is a terminal, it gets a progress bar."""
        self.folder.mkdir(parents=True, exist_ok=True)
        stamps = {name: stamp for name, stamp in source.stamps().items() if is_below(name) and is_wanted(name)}
        # A source with no file at all is more likely lost or not filled yet than emptied by the script.
        for name in self._stamps.keys() - stamps.keys() if stamps else ():
            self._remove(name)
        wanted = {name: self._describe(name) for name, stamp in stamps.items() if stamp != self._stamps.get(name)}
        if not wanted:
            return
        total = sum(int(stamps[name].split()[0]) for name in wanted)
        is_small = total - sum(each.size for each in wanted.values()) < LARGE_BYTES
        with click.progressbar(
            length=max(total, 1),
            label=f"Copying {len(wanted)} file(s), {total / 1e6:,.1f} MB",
            file=sys.stderr,
            hidden=not sys.stderr.isatty() or (self.has_files and is_small),
        ) as bar:
            for name, continues, pieces in source.read(list(wanted.values())):
                if name not in wanted:
                    raise OSError(f"{name!r} was sent, but not asked for")
                bar.update(wanted[name].size * continues)
                self._write(Contents(name, continues, _counted(pieces, bar.update)))
                self._stamps[name] = stamps[name]
            bar.update(bar.length or 0)

    def _describe(self, name: str) -> Wanted:
        if not (path := self.folder / name).is_file():
            return Wanted(name)
        with path.open("rb") as file:
            return Wanted(name, size := path.stat().st_size, checksum_of_start(file, size))

    def _write(self, contents: Contents) -> None:
        path, pieces = self.folder / contents.name, iter(contents.pieces)
        if not (first := next(pieces, b"")) and contents.continues:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if contents.continues else atomic_write(path) as file:
            file.write(first)
            file.writelines(pieces)
        self._written[contents.name] = _signature(path)

    def _remove(self, name: str) -> None:
        del self._stamps[name]
        if (signature := self._written.pop(name, None)) and signature == _signature(self.folder / name):
            (self.folder / name).unlink()
            with contextlib.suppress(OSError):  # The first folder that is not empty ends this.
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()


def _counted(pieces: Iterable[bytes], count: Callable[[int], object]) -> Iterator[bytes]:
    for piece in pieces:
        count(len(piece))
        yield piece


def _signature(path: Path) -> tuple[int, ...] | None:
    with contextlib.suppress(FileNotFoundError):
        stat = path.lstat()
        return stat.st_mtime_ns, stat.st_size, stat.st_ino
    return None
