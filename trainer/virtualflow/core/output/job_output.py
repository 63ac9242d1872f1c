"""Keeping `vf.output_dir()` for the job. Chief-only code counts as done only once its files are stored."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from virtualflow.core.checkpoint.store import Store
from virtualflow.core.codec import Tree
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.output.output_copy import FileVersion, OutputCopy
from virtualflow.core.output.rewinding import (
    KEPT_BYTES,
    VOID_FOLDER,
    inherit,
    latest_files,
    list_output,
    note_dispute,
    rewind,
)
from virtualflow.core.output.uploads import SPARES, Uploads, stored_pieces
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.storage.outages import is_full, may_pass
from virtualflow_api.messages import OUTPUT_NOT_STORED


class JobOutput:
    """Keeps a worker's `vf.output_dir()` in step with the job's storage and checkpoints.

    On a volume all workers use the stored folder itself. Otherwise each has a copy, and the chief uploads its own. The
    methods that checkpoints call are described in `OutputHooks`.
    """

    def __init__(
        self, store: Store | None, copy: OutputCopy, journal: Journal, reporter: Reporter, is_audited: bool
    ) -> None:
        self.copy = copy
        self.failure = ""
        """The message that says why the last upload failed."""
        self.is_cut_off = False
        """Whether that failure was an outage, which may pass."""
        self.has_backlog = False
        """Whether the chief holds files in memory, for which its disk had no room."""
        self.write_backlog: Callable[[], None] = lambda: None
        """A back end that holds such files sets this to a function that tries to write them again."""
        self._store = store
        self._journal = journal
        self._reporter = reporter
        self._is_audited = is_audited
        self._uploads = Uploads(store.folder, copy) if store and not store.folder.local else None
        self._uploaded: dict[str, FileVersion] = {}
        self._unstored: dict[str, FileVersion] = {}
        self._error: Exception | None = None
        self._is_rewound = self._is_open = False
        self._sections: set[int] = set()
        """The script sections that this worker has run as chief."""

    @property
    def is_behind(self) -> bool:
        """Whether this worker has run a script section as chief whose files are not stored yet."""
        return bool(self._sections - self._journal.performed)

    def open(self) -> Path:
        """Returns the folder's path. The first call fills it with the files that the job has stored."""
        if not self._is_open:
            self.rewind()
            self._fetch()
        self._is_open = True
        return self.copy.path

    def rewind(self) -> None:
        """Sets the stored files back after a rollback. It must run before the script writes and before a resume."""
        try:
            lost = rewind(self._store) if self._store and not self._is_rewound else []
        except OSError as error:
            if not is_full(error):
                raise
            # Without its number the error counts as an outage, so a job that has trained waits for room.
            raise OSError(f"there is no room to set vf.output_dir() back ({error.strerror})") from None
        if lost:
            self._reporter.warn(
                "OutputSetAside",
                "These files of vf.output_dir() were overwritten after the step that the job has gone back to, and "
                f"are missing until the script writes them again: {', '.join(lost[:8])}. They are in {VOID_FOLDER}/.",
            )
        self._is_rewound = True

    def resume(self, checkpoint: Tree) -> None:
        """Fetches all files that were written before this checkpoint."""
        self._fetch()
        unstored = checkpoint.get("unstored_output", {})
        for name, version in self.copy.newer_in({name: FileVersion(*each[0]) for name, each in unstored.items()}):
            if (contents := unstored[name][1]) is None:
                if self._store and (origin := self._store.origin()):
                    self.copy.take(name, version, partial(stored_pieces, origin / SPARES, version.checksum))
            elif not self.copy.take(name, version, partial(_from_offset, contents)):  # It changed as it was read.
                self.copy.take_whole(name, version.number, [contents])

    def listed(self) -> Tree:
        """Returns what a checkpoint of this moment needs for a rollback."""
        if not self._is_audited:
            return {}
        return {"output": list_output(self.copy.path, self.copy.versions(look_again=True))}

    def store_for_checkpoint(self, is_leaving: bool) -> Tree:
        """Uploads, and returns what the checkpoint must hold of files that a resumed job might lack.

        Those are the files that failed and, if this worker is leaving, the latest ones. Other workers leave at the same
        time, perhaps from the iteration before, and an object store keeps whichever upload ends last. For an
        overwritten file that does not fit, the checkpoint names a spare copy.
        """
        held = {} if self.upload() else self._unstored
        if (room := KEPT_BYTES - sum(version.size for version in held.values())) < 0:
            raise OSError(f"it would lack files that are not stored. {self.failure.rstrip('.')}") from self._error
        spared = {}
        if is_leaving and self._uploads:
            versions = self.copy.versions()
            held = held | latest_files(versions, room)
            spared = {name: versions[name] for name in self.copy.overwritten & versions.keys() - held.keys()}
            for name, version in sorted(spared.items()):
                self._uploads.store_spare(name, version)
        elif self._uploads and not held:
            self._uploads.remove_spares()
        files: Tree = {name: [list(each), self.copy.read(name, 0, each.size)] for name, each in held.items()}
        files |= {name: [list(version), None] for name, version in sorted(spared.items())}
        return {"unstored_output": files} if files else {}

    def note_backlog(self, has_backlog: bool) -> None:
        if self.has_backlog and not (has_backlog or self._unstored):
            self._reporter.withdraw(OUTPUT_NOT_STORED)
        self.has_backlog = has_backlog

    def end_script_section(self, script_section: int) -> None:
        """Uploads what this worker has written as chief in the script section that has just ended."""
        self.copy.set_author(True)
        self.copy.touch()
        self._sections = self._sections | {script_section}
        self.upload()

    def stop(self) -> None:
        """Stops all uploads, because an audit has found results that differ and the files may be wrong."""
        if self._uploads:
            self._uploads.is_stopped = True

    def note_dispute(self) -> None:
        if self._store:
            note_dispute(self._store)

    def finish(self) -> bool:
        """Returns whether all files are stored. It checks them all, since a former chief may have uploaded late."""
        self.write_backlog()
        self._uploaded = {}
        if self.has_backlog:
            self.failure, self.is_cut_off = (
                "The disk has no room for files that the script wrote during training.",
                False,
            )
        return not self.has_backlog and self.upload()

    def upload(self) -> bool:
        """Uploads what has changed and returns whether all is stored, or else warns. Any thread may call this."""
        sections, is_on_volume = self._sections, self.copy.is_shared
        versions = {} if is_on_volume else self.copy.versions(look_again=True)
        failures: dict[str, Exception] = {} if is_on_volume else {**self.copy.failures, **self.copy.missing}
        if self._uploads and versions != self._uploaded:
            try:
                failures |= self._uploads.upload(versions)
            except Exception as error:
                failures |= {name: error for name, version in versions.items() if self._uploaded.get(name) != version}
        self._unstored = {name: versions[name] for name in failures if name in versions and versions[name].is_file}
        if failures:
            name, self._error = next(iter(failures.items()))
            self.is_cut_off = may_pass(self._error)
            where = f"uploaded to {self._store.folder.url}/output" if self._store else "kept"
            self.failure = f"In vf.output_dir(), {name} could not be {where}: {self._error}."
            self._reporter.warn(OUTPUT_NOT_STORED, f"{self.failure} It is tried again with each checkpoint.")
            return False
        self._uploaded = versions
        if not self.has_backlog:
            self._reporter.withdraw(OUTPUT_NOT_STORED)
        self._journal.note(performed=sections)
        return True

    def _fetch(self) -> None:
        if self._uploads:
            self._uploads.download()
        # A job that resumes an earlier one carries on from its files, and leaves the originals alone.
        if self._store and (origin := self._store.origin()) and origin.url != self._store.folder.url:
            inherit(origin, self.copy.path)


def _from_offset(contents: bytes, start: int) -> list[bytes]:
    return [contents[start:]]
