"""Picking up from a checkpoint, when no worker holds the job's state."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from virtualflow.checkpoint.store import Store, checkpoint_names, read_newest
from virtualflow.codec import Tree
from virtualflow.errors import FatalError
from virtualflow.protocol.board_messages import CallState
from virtualflow.protocol.fingerprint import differences
from virtualflow.protocol.journal import CallRecord, Journal, JournalSummary
from virtualflow.worker.call import Call
from virtualflow.worker.reporter import Reporter

log = logging.getLogger(__name__)


class SavedCall(NamedTuple):
    state: CallState
    bookmark: Tree = None


def make_checkpoint(journal: Journal, call: Call | None = None, state: CallState | None = None) -> Tree:
    """Of a call under way, or else of the finished calls alone. This tree is part of the checkpoint format."""
    checkpoint = {
        "call": len(journal.records),
        "tick": 0,
        "step": journal.progress.step,
        "journal": journal.page().to_tree(),
    }
    if call and call.tick:
        checkpoint |= (state or call.save()).to_tree()
        checkpoint |= {"step": call.progress.step, "fingerprint": call.fingerprint, "bookmark": call.bookmark}
    return checkpoint


class Resumption:
    def __init__(self, store: Store | None, journal: Journal, reporter: Reporter) -> None:
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._checkpoint: Tree = None
        self._source: tuple[str, list[str]] | None = None
        self._tried = False

    def refresh(self) -> None:
        """Reads the newest checkpoint, unless it has already. With none, proves that one can be written."""
        if not self._store:
            return
        if origin := self._store.origin():
            folder = origin / "checkpoints"
            if self._source != (source := (folder.url, checkpoint_names(folder))):
                self._checkpoint = read_newest(folder, lambda text: self._reporter.warn("CheckpointDamaged", text))
                self._source = source
                self._journal.merge_summary(JournalSummary.model_validate(self._checkpoint["journal"]))
                log.info(f"resuming from step {self._checkpoint['step']}, from a checkpoint in {folder.url}")
        if not self._tried and not (origin and origin.url == self._store.folder.url):
            self._store.try_writing()
            self._tried = True

    def resume(self, call: Call) -> SavedCall | None:
        """Returns the state of this call, if it was under way. If it was finished, puts its record in the journal."""
        checkpoint = self._checkpoint
        if checkpoint is None or call.index > checkpoint["call"]:
            return None
        if call.index == checkpoint["call"]:
            if "parts" not in checkpoint:
                return None
            self._compare(call, checkpoint["fingerprint"])
            return SavedCall(CallState.model_validate(checkpoint), checkpoint["bookmark"])
        record = CallRecord.model_validate(checkpoint["journal"]["records"][call.index])
        was_last = call.index + 1 == checkpoint["call"] and "parts" not in checkpoint
        if self._compare(call, record.fingerprint) and was_last and record.parts:
            return SavedCall(CallState(tick=0, parts=record.parts))  # The changed script may ask for more epochs.
        if not self._journal.has_finished(call.index):
            self._journal.append(record.model_copy(update={"fingerprint": call.fingerprint, "chief": None}))
        return None

    def forget(self) -> None:
        self._checkpoint = self._source = None

    def _compare(self, call: Call, fingerprint: Mapping[str, str]) -> bool:
        """Returns whether they differ, if that is allowed."""
        assert self._store and self._source
        different = differences(call.fingerprint, fingerprint)
        if different and self._store.storage.resume != "Always":
            raise FatalError(
                f"This run differs from the checkpoint in {self._source[0]} in: {different}. Use another "
                "checkpoint.name (locally, another --dir), or set checkpoint.resume to Always to carry on from it, or "
                "to Never to start afresh.",
                reason="CheckpointMismatch",
            )
        return bool(different)
