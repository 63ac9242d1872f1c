"""Picking up from a checkpoint, when no worker holds the job's state."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from virtualflow.checkpoint.archive import Archive
from virtualflow.checkpoint.folder import Folder
from virtualflow.checkpoint.store import Store, checkpoint_names, read_newest
from virtualflow.codec import Tree
from virtualflow.errors import FatalError
from virtualflow.protocol.board_messages import CallState
from virtualflow.protocol.fingerprint import differences
from virtualflow.protocol.journal import CallRecord, Journal, JournalPage
from virtualflow.worker.call import Call
from virtualflow.worker.patience import StoragePatience
from virtualflow.worker.reporter import Reporter
from virtualflow_api.messages import CHECKPOINT_MISMATCH

log = logging.getLogger(__name__)


class SavedCall(NamedTuple):
    state: CallState
    bookmark: Tree = None


def make_checkpoint(journal: Journal, call: Call | None = None, state: CallState | None = None) -> Tree:
    """Of a call under way, or else of the finished calls alone. This tree is part of the checkpoint format."""
    checkpoint = {
        "generation": journal.generation,
        "call": len(journal.records),
        "tick": 0,
        "step": journal.progress.step,
        "non_finite_step": (call.progress if call and call.tick else journal.progress).non_finite_step,
        "journal": journal.page().to_tree(),
    }
    if call and call.tick:
        checkpoint |= (state or call.save()).to_tree()
        checkpoint |= {"step": call.progress.step, "fingerprint": call.fingerprint, "bookmark": call.bookmark}
    return checkpoint


class Resumption:
    def __init__(self, store: Store | None, journal: Journal, reporter: Reporter, patiently: StoragePatience) -> None:
        self._patiently = patiently
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._checkpoint: Tree = None
        self._records: list[CallRecord] = []
        self._source: tuple[str, list[str]] | None = None
        self._origin: Folder | None = None
        self._tried = False
        self._taken_up: tuple[int, int] | None = None
        """A call that the checkpoint had finished and a changed script goes on with, and the step then."""

    def refresh(self) -> None:
        """Reads the newest checkpoint, unless it has already. With none, proves that one can be written."""
        if not self._store:
            return
        self._store.discard(self._store.storage.rollbacks, spare_newest=True)
        if origin := self._store.origin():
            folder = origin / "checkpoints"
            void = self._store.is_void if origin.url == self._store.folder.url else None
            names = checkpoint_names(folder, void)
            if self._source != (source := (folder.url, names)):
                self.take(read_newest(folder, partial(self._reporter.warn, "CheckpointDamaged"), is_void=void), origin)
                self._source = source
                log.info(f"resuming from step {self._checkpoint['step']}, from a checkpoint in {folder.url}")
        if not self._tried and not (origin and origin.url == self._store.folder.url):
            self._store.try_writing()
            self._tried = True

    def take(self, checkpoint: Tree, origin: Folder) -> None:
        self._checkpoint, self._origin = checkpoint, origin
        # Its records name their files themselves, which may be in another job's archive.
        page = JournalPage.model_validate(checkpoint["journal"] | {"archived": {}})
        self._records = page.records
        self._journal.merge_summary(page)

    def resume(self, call: Call) -> SavedCall | None:
        """Returns the state of this call, if it was under way. If it was finished, puts its record in the journal."""
        checkpoint = self._checkpoint
        if checkpoint is None or call.index > checkpoint["call"]:
            return None
        if call.index == checkpoint["call"]:
            if "parts" not in checkpoint:
                return None
            self._compare(call, checkpoint["fingerprint"])
            self._warn_of_optimizer(call, checkpoint["fingerprint"])
            return SavedCall(CallState.model_validate(checkpoint), checkpoint["bookmark"])
        record = self._records[call.index]
        if self._compare(call, record.fingerprint) and record.parts and self._is_last_to_train(call.index):
            # The changed script may ask for more epochs, so all that came after this call is void.
            self._journal.start_generation(checkpoint.get("generation", 0) + 2, last_stretch=call.index)
            self._taken_up = call.index, self._checkpoint["step"]
            self._warn_of_optimizer(call, record.fingerprint)
            return SavedCall(CallState(tick=0, parts=record.parts))
        if not self._journal.has_finished(call.index):
            if call.subject is not None and (different := differences(call.task.fingerprint, record.fingerprint)):
                self._reporter.warn(
                    "CallNotRepeated",
                    f"vf call {call.index + 1} differs from the checkpoint's in: {different}. It is not run again, "
                    "because a later call has trained since. Use resume: Never to start afresh.",
                )
            self._journal.append(
                self._adopt(record).model_copy(update={"fingerprint": call.fingerprint, "chief": None})
            )
        return None

    def pass_call(self, call: Call) -> Tree:
        """Returns the result of a call in the journal. Unless it ended here, its final state is loaded."""
        record = self._journal.records[call.index]
        if not call.finished_here:
            call.must_match(record.fingerprint)
            call.load(CallState(tick=0, parts=record.script_parts | (self._value(record, "parts") or {})))
        return self._value(record, "result")

    def _value(self, record: CallRecord, field: str) -> Tree:
        if field not in record.archived:
            return getattr(record, field)
        assert self._store
        return self._patiently(partial(self._store.archive.get, record.archived[field]))

    def note_end(self, call: Call) -> None:
        if self._taken_up == (call.index, call.progress.step):
            self._reporter.warn(
                "CallNotRepeated",
                f"The script has changed, but vf call {call.index + 1} took no further step: in the checkpoint it had "
                "run all its epochs, or stopped early. Ask for more epochs, or use resume: Never to start afresh.",
            )

    def _warn_of_optimizer(self, call: Call, saved: Mapping[str, str]) -> None:
        if call.fingerprint.get("optimizer") != saved.get("optimizer"):
            self._reporter.warn(
                "OptimizerResumed",
                "The optimizer's settings differ from the checkpoint's. A learning rate that is a number is state, so "
                "it comes from the checkpoint and not from the script. To set another, use a LearningRateScheduler.",
            )

    def has_finished(self, call: int) -> bool:
        return self._checkpoint is not None and call < self._checkpoint["call"]

    def _is_last_to_train(self, call: int) -> bool:
        record, *later = self._records[call:]
        return self._checkpoint["step"] == record.progress["step"] and all(each.subject is None for each in later)

    def _adopt(self, record: CallRecord) -> CallRecord:
        """Fetches what an earlier job has archived, so that this job does not depend on that one's files."""
        assert self._store and self._origin
        if self._origin.url == self._store.folder.url:
            return record
        archive = Archive(self._origin)
        values = self._patiently(lambda: {field: archive.get(name) for field, name in record.archived.items()})
        return record.model_copy(update={**values, "archived": {}})

    def forget(self) -> None:
        self._checkpoint = self._source = None
        self._records = []

    def _compare(self, call: Call, fingerprint: Mapping[str, str]) -> bool:
        """Returns whether they differ, if that is allowed."""
        assert self._store
        different = differences(call.fingerprint, fingerprint)
        if different and self._store.storage.resume != "Always":
            raise self._mismatch(different)
        if different:
            self._journal.start_generation(self._checkpoint.get("generation", 0) + 1)
        return bool(different)

    def _mismatch(self, different: str) -> FatalError:
        assert self._store and self._origin
        found = f"This run differs from the checkpoint in {self._origin.url}/checkpoints in: {different}."
        cure = (
            "It is this job's own, so only a new job can start afresh."
            if self._store.storage.resume == "Never"
            else "Use another job name or checkpoint.name (locally, another --dir), or set checkpoint.resume "
            "(--resume) to Always to carry on from it, or to Never to start a new job afresh."
        )
        return FatalError(f"{found} {cure}", CHECKPOINT_MISMATCH)
