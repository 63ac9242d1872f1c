"""Passing the files of `vf.output_dir()` between workers that have a copy each.

Every answer of a worker bears its copy's checksum, and the asker fetches what it lacks before it uses the answer. So
whoever learns that some work is done, from a state, a journal or a chief's word, also has the files that it made.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from virtualflow.core.codec import Tree
from virtualflow.core.output.output_copy import PIECE_BYTES, FileVersion, OutputCopy
from virtualflow.core.protocol.message import Message
from virtualflow.core.protocol.peer_messages import AskFiles, AskPiece, FileList, Posted
from virtualflow_api.atomic_file import partial_path

TRIES = 3
"""A file that changes under each try is being written for later work, and comes with the word that this is done."""


class OutputSharing:
    """Answers questions about this worker's output files, and fetches those that a peer has newer."""

    def __init__(self, copy: OutputCopy, may_be_shared: bool) -> None:
        """Without storage the folder is ./output, which `may_be_shared` through a volume of the template's."""
        self._copy = copy
        self._may_be_shared = may_be_shared

    def checksum(self) -> str:
        return "" if self._copy.is_shared else self._copy.checksum()

    def answer(self, question: AskFiles | AskPiece) -> Message:
        if isinstance(question, AskPiece):
            return Posted(value=self._copy.read(question.name, question.start, min(question.size, PIECE_BYTES)))
        is_shared = bool(question.mark) and (self._copy.path / question.mark).exists()
        return FileList(files={name: list(each) for name, each in self._copy.versions().items()}, is_shared=is_shared)

    def fetch(self, ask: Callable[[AskFiles | AskPiece], Tree]) -> None:
        """Takes everything that is newer in one peer's copy."""
        for _ in range(TRIES):
            with self._marked() as mark:
                theirs = FileList.model_validate(ask(AskFiles(mark=mark)))
            is_whole = True
            for name, version in self._copy.newer_in({name: FileVersion(*each) for name, each in theirs.files.items()}):
                try:
                    if theirs.is_shared:
                        self._copy.adopt(name, version)
                    else:
                        is_whole &= self._copy.take(name, version, partial(_pieces, ask, name, version.size))
                except OSError as error:
                    self._copy.missing[name] = error
            if is_whole:
                return

    @contextlib.contextmanager
    def _marked(self) -> Iterator[str]:
        """Yields the name of a file by which a peer can tell that it has this very folder."""
        if not self._may_be_shared:
            yield ""
            return
        with partial_path(self._copy.path / "mark") as mark:
            with contextlib.suppress(OSError):
                mark.touch()
            yield mark.name


def _pieces(ask: Callable[[AskPiece], Tree], name: str, size: int, start: int) -> Iterator[bytes]:
    for at in range(start, size, PIECE_BYTES):
        yield Posted.model_validate(ask(AskPiece(name=name, start=at, size=size - at))).value
