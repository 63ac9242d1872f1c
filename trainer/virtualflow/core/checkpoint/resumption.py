"""Picking up from a checkpoint, when no worker holds the job's state."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.archive import Archive
from virtualflow.core.checkpoint.journal_files import whole_journal
from virtualflow.core.checkpoint.output_hooks import OutputHooks
from virtualflow.core.checkpoint.store import Store, checkpoint_names, read_newest
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.protocol.fingerprint import (
    STARTING_WEIGHTS,
    differences,
    start_from_other_weights,
)
from virtualflow.core.protocol.journal import CallRecord, Journal, JournalPage
from virtualflow.core.protocol.peer_messages import CallState
from virtualflow.core.storage.folder import Folder
from virtualflow.core.storage.retry import StorageRetry
from virtualflow_api.messages import CHECKPOINT_MISMATCH

log = logging.getLogger(__name__)

DAMAGED = "CheckpointDamaged"


class SavedCall(NamedTuple):
    """The state from which a call goes on."""

    state: CallState
    data_position: Tree = None
    other_fingerprint: Mapping[str, str] | None = None
    """The fingerprint under which the state was saved, if the script has changed the call since."""


def make_checkpoint(journal: Journal, call: Call | None = None, state: CallState | None = None) -> Tree:
    """Returns a checkpoint of the finished calls and of the call under way. Its keys are part of the stored format."""
    checkpoint = {
        "generation": journal.generation,
        "call": len(journal.records),
        "tick": 0,
        "step": journal.progress.step,
        "non_finite_step": (call.progress if call and call.iteration else journal.progress).non_finite_step,
        "journal": journal.to_tree(),
    }
    if call and call.iteration:
        state = state or call.save()
        checkpoint |= {"tick": state.iteration, "parts": state.parts}
        checkpoint |= {"step": call.progress.step, "fingerprint": call.fingerprint, "bookmark": call.data_position}
    return checkpoint


class Resumption:
    """Holds the checkpoint that a worker resumes from, and matches the script's calls against it one by one."""

    def __init__(
        self,
        store: Store | None,
        journal: Journal,
        reporter: Reporter,
        retrying: StorageRetry,
        output: OutputHooks | None = None,
        compares: bool = True,
    ) -> None:
        """With `compares` off, it takes every call to be the same as the one in the checkpoint."""
        self._output = output
        self._compares = compares
        self._retrying = retrying
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._checkpoint: Tree = None
        self._records: list[CallRecord] = []
        self._source: tuple[str, list[str]] | None = None
        self._origin: Folder | None = None
        self._tried = False
        self._outdated: set[int] = set()
        """The models whose last call was passed without loading its state, since only a later call's state is kept."""
        self._has_read_outdated = False

    def refresh(self) -> None:
        """Reads the newest checkpoint if it has not yet. If the job has none, it checks that one can be written."""
        if not (self._store and self._output):
            return
        self._output.rewind()
        self._store.discard(self._store.storage.rollbacks, spare_newest=True)
        if origin := self._store.origin():
            folder = origin / "checkpoints"
            void = self._store.is_void if origin.url == self._store.folder.url else None
            names = checkpoint_names(folder, void)
            if self._source != (source := (folder.url, names)):
                checkpoint = read_newest(folder, partial(self._reporter.warn, DAMAGED), (), void, spares_frozen=True)
                self._output.resume(checkpoint)
                self.take(checkpoint, origin)
                self._source = source
                log.info(f"resuming from step {self._checkpoint['step']}, from a checkpoint in {folder.url}")
        if not self._tried and not (origin and origin.url == self._store.folder.url):
            self._store.try_writing()
            self._tried = True

    def take(self, checkpoint: Tree, origin: Folder) -> None:
        """Resumes from this checkpoint, which comes from the job folder `origin`."""
        # Each record names its own archived files, which may be in another job's folder.
        page = JournalPage.model_validate(whole_journal(checkpoint["journal"], Archive(origin)) | {"archived": {}})
        self._checkpoint, self._origin = checkpoint, origin
        self._records = page.records
        self._journal.merge_summary(page)

    def resume(self, call: Call) -> SavedCall | None:
        """Returns the call's state if it is to go on from there. A finished call's record goes into the journal."""
        checkpoint = self._checkpoint
        if checkpoint is None or call.index > checkpoint["call"]:
            return None
        if call.index == checkpoint["call"]:
            if "parts" not in checkpoint:
                return None
            state = CallState(iteration=checkpoint["tick"], parts=self._mended(checkpoint["parts"], call))
            if not self._compare(call, checkpoint["fingerprint"]):
                return SavedCall(state, checkpoint["bookmark"])
            # A changed evaluation starts again, or its result would be a mixture of two.
            return (
                None
                if call.trained_model is None
                else SavedCall(state, checkpoint["bookmark"], checkpoint["fingerprint"])
            )
        record = self._records[call.index]
        record = record.model_copy(update={"parts": self._mended(record.parts, call)})
        if self._compare(call, record.fingerprint):
            if self._has_no_training_after(call.index) and (record.parts or record.trained_model is None):
                # The call is taken up or run again, so all that came after it is void.
                self._journal.start_generation(checkpoint.get("generation", 0) + 2, last_script_section=call.index)
                if record.parts is None:
                    return None
                return SavedCall(CallState(iteration=0, parts=record.parts), None, record.fingerprint)
            if different := differences(call.task.settings, record.fingerprint):
                raise FatalError(
                    f"vf call {call.index + 1} differs from the checkpoint's in: {different}. It cannot be run again, "
                    "because a later call has trained since. Undo that change, or use resume: Never to start afresh. "
                    "A new job can start from the weights that `virtualflow export` writes.",
                    CHECKPOINT_MISMATCH,
                )
        if not self._journal.has_finished(call.index):
            fingerprint = record.fingerprint | call.fingerprint
            self._journal.append(self._adopt(record).model_copy(update={"fingerprint": fingerprint, "chief": None}))
        return None

    def load(self, call: Call, saved: SavedCall) -> None:
        """Gives the call its saved state, and makes the settings that the script has changed take effect."""
        call.load(saved.state)
        if saved.other_fingerprint is None or call.trained_model is None:
            return
        changes = [
            differences(call.task.settings, saved.other_fingerprint),
            *call.task.take_up(saved.other_fingerprint),
        ]
        if call.task.done and any(changes):
            raise FatalError(
                f"vf call {call.index + 1} differs from the checkpoint's in: {', '.join(filter(None, changes))}. That "
                "could have no effect, because the call has no step left: it had run all its epochs, or stopped early. "
                "Undo the change, ask for more epochs, or use resume: Never to start afresh.",
                CHECKPOINT_MISMATCH,
            )
        if call.task.done:
            log.info(f"vf call {call.index + 1} had ended, and its settings are the same, so it takes no further step")

    def checks_data(self, call: int, reads_weights: bool) -> bool:
        """Tells whether this call must have the same data as when the job first ran it.

        Between two finished calls on a model, this worker lacks the weights that the job had at that point. If the
        script reads them there and makes data from them, later finished calls get other data although nothing has
        changed.
        """
        self._has_read_outdated |= reads_weights and bool(self._outdated)
        return not (self._has_read_outdated and self.has_finished(call))

    def pass_call(self, call: Call) -> Tree:
        """Returns the result of a call in the journal, and loads its final state unless it ended on this worker."""
        record = self._journal.records[call.index]
        if not call.finished_here:
            call.must_match(record.fingerprint)
            call.load(CallState(iteration=0, parts=record.script_parts | (self._value(record, "parts") or {})))
            if record.trained_model is not None:
                (self._outdated.discard if record.has_parts else self._outdated.add)(record.trained_model)
        return self._value(record, "result")

    def _mended(self, parts: Tree, call: Call) -> Tree:
        """Takes frozen weights whose file is damaged from the script, which has usually made the same ones."""
        if not (lacking := {name for name, array in codec.frozen_in(parts).items() if not array.fetch}):
            return parts
        assert self._origin
        fact = f"{min(lacking)}.vfarray in {self._origin.url}/checkpoints/frozen is damaged"
        if lacking - (own := call.frozen).keys():
            raise FatalError(
                f"{fact}, and the script does not make those weights. Restore the file, or move the checkpoints that "
                "name it away.",
                "CheckpointUnusable",
            )
        self._reporter.warn(DAMAGED, f"{fact}. The script has made the same weights, so the job goes on with those.")
        return codec.filled_in(parts, own)

    def _value(self, record: CallRecord, field: str) -> Tree:
        if field not in record.archived:
            return getattr(record, field)
        assert self._store
        return self._retrying(partial(self._store.archive.get, record.archived[field]))

    def has_finished(self, call: int) -> bool:
        """Tells whether the call with this index had ended when the checkpoint was written."""
        return self._checkpoint is not None and call < self._checkpoint["call"]

    def _has_no_training_after(self, call: int) -> bool:
        record, *later = self._records[call:]
        return self._checkpoint["step"] == record.progress["step"] and all(each.trained_model is None for each in later)

    def _adopt(self, record: CallRecord) -> CallRecord:
        """Fetches what an earlier job has archived, so that this job does not depend on that one's files."""
        assert self._store and self._origin
        if self._origin.url == self._store.folder.url:
            return record
        archive = Archive(self._origin)
        values = self._retrying(lambda: {field: archive.get(name) for field, name in record.archived.items()})
        return record.model_copy(update={**values, "archived": {}})

    def forget(self) -> None:
        """Lets go of the checkpoint, to free its memory."""
        self._checkpoint = self._source = None
        self._records = []

    def _compare(self, call: Call, fingerprint: Mapping[str, str]) -> bool:
        """Returns whether the call differs from the fingerprint. It raises instead unless `resume` is Always."""
        assert self._store
        if not self._compares:
            return False
        different = differences(call.fingerprint, fingerprint)
        if "parts" not in self._checkpoint and start_from_other_weights(call.fingerprint, fingerprint):
            different = different or STARTING_WEIGHTS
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
