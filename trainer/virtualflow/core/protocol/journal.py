"""What a job remembers of its script's past, so that a newcomer can catch up with it.

Call n is the script's n-th `vf` call, and script section n is the code before it. The journal goes into checkpoints, so
its messages are part of their format.
"""

import threading
from collections.abc import Iterable, Mapping

from pydantic import Field, model_validator

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.protocol.message import Message
from virtualflow_api.messages import Progress

SMALL_PART_BYTES = 1 << 14

Archived = dict[str, str]
"""Maps a record's field, `result` or `parts`, to the file in the job's archive that now holds its value."""


class CallRecord(Message):
    """What the job remembers of a finished call."""

    fingerprint: dict[str, str]
    result: Tree
    progress: dict[str, Tree]
    """The job's `Progress` when the call ended."""
    trained_model: int | None = Field(alias="subject")
    """The first call that changed the same model."""
    parts: dict[str, Tree] | None
    """The final state, or None once a later call has changed the same model."""
    chief: int | None
    """Who was chief when the call ended, and so for the script section after it."""
    script_parts: dict[str, Tree] = Field(default_factory=dict)
    """The final state of the script's own objects. Large ones are kept only by the last record, and within `parts`."""
    archived: Archived = Field(default_factory=dict)

    @property
    def has_parts(self) -> bool:
        return self.parts is not None or "parts" in self.archived

    def without(self, archived: Archived) -> "CallRecord":
        """Leaves out the values that are in these files."""
        archived = {field: name for field, name in archived.items() if field != "parts" or self.has_parts}
        return self.model_copy(update={**dict.fromkeys(archived), "archived": self.archived | archived})


class JournalSummary(Message):
    """All of a journal but its records, which is small enough to go with every handshake."""

    performed: list[int]
    skipped: list[int]
    numerics: list[dict[str, str]]
    generation: int = 0
    released: list[int] = Field(default_factory=list)
    archived: dict[int, Archived] = Field(default_factory=dict)


class JournalPage(JournalSummary):
    """A journal's summary, with its records from some call on."""

    since: int
    """The index of the first record."""
    records: list[CallRecord]

    @model_validator(mode="before")
    @classmethod
    def _put_script_parts_back(cls, tree: Tree) -> Tree:
        """Checkpoints that 0.3.0 wrote hold each record's `script_parts` in a list beside the records."""
        if not isinstance(tree, dict) or "script_parts" not in tree:
            return tree
        pairs = zip(tree["records"], tree["script_parts"], strict=True)
        return tree | {"records": [record | {"script_parts": parts} for record, parts in pairs]}


class Journal:
    """A worker's copy of the journal.

    The script's thread changes it, the RPC server's reads it, and the checkpoint writer's notes what is archived.
    """

    def __init__(self) -> None:
        self.records: list[CallRecord] = []
        self.performed: set[int] = set()
        """The script sections that a chief has run to their end."""
        self.skipped: set[int] = set()
        """The script sections in which a worker was told that it is not the chief."""
        self.numerics: list[dict[str, str]] = []
        """Every kind of numerics that has taken part."""
        self.released: set[int] = set()
        """The models that the script has let go of, each known by the first call that changed it."""
        self.generation = 0
        """This rises when a changed script resumes. What was noted in an earlier one may no longer hold."""
        self._lock = threading.RLock()

    @property
    def owed(self) -> set[int]:
        """The script sections whose chief-only code has yet to be run."""
        return self.skipped - self.performed

    @property
    def progress(self) -> Progress:
        return Progress.model_validate(self.records[-1].progress) if self.records else Progress()

    def has_finished(self, call: int) -> bool:
        return call < len(self.records)

    def append(self, record: CallRecord) -> None:
        def aged(call: int, old: CallRecord) -> CallRecord:
            # An acting chief needs the state that an owed script section began with.
            if call + 1 in self.owed:
                return old
            if old.has_parts and old.trained_model == record.trained_model:
                archived = {field: name for field, name in old.archived.items() if field != "parts"}
                old = old.model_copy(update={"parts": None, "archived": archived})
            if call + 1 == len(self.records):
                small = {name: part for name, part in old.script_parts.items() if codec.size(part) <= SMALL_PART_BYTES}
                old = old.model_copy(update={"script_parts": small})
            return old

        with self._lock:
            self.records = [*(aged(call, old) for call, old in enumerate(self.records)), record]

    def note(
        self,
        performed: Iterable[int] = (),
        skipped: Iterable[int] = (),
        numerics: Iterable[dict[str, str]] = (),
        released: Iterable[int] = (),
    ) -> None:
        with self._lock:
            self.performed = self.performed.union(performed)
            self.skipped = self.skipped.union(skipped)
            self.numerics = self.numerics + [kind for kind in numerics if kind not in self.numerics]
            self.released = self.released.union(released)

    def note_archived(self, files: Mapping[int, Archived]) -> None:
        with self._lock:
            self.records = [
                record.without(files[call]) if files.get(call, record.archived) != record.archived else record
                for call, record in enumerate(self.records)
            ]

    def start_generation(self, generation: int, last_script_section: int | None = None) -> None:
        """Begins a generation, in which the script sections after `last_script_section` are to be run again."""
        with self._lock:
            if generation > self.generation:
                self.generation, self.released = generation, set()
                if last_script_section is not None:
                    self.performed = {section for section in self.performed if section <= last_script_section}
                    self.skipped = {section for section in self.skipped if section <= last_script_section}

    def summary(self) -> JournalSummary:
        with self._lock:
            return JournalSummary(
                performed=sorted(self.performed),
                skipped=sorted(self.skipped),
                numerics=self.numerics,
                generation=self.generation,
                released=sorted(self.released),
                archived={call: record.archived for call, record in enumerate(self.records) if record.archived},
            )

    def page(self, since: int = 0) -> JournalPage:
        return JournalPage(**dict(self.summary()), since=since, records=self.records[since:])

    def merge_summary(self, summary: JournalSummary) -> None:
        with self._lock:
            if summary.generation > self.generation:
                self.generation, self.performed, self.released = summary.generation, set(), set()
                self.skipped = {section for section in self.skipped if section <= len(self.records)}
            self.note(numerics=summary.numerics)
            if summary.generation == self.generation:
                self.note(summary.performed, summary.skipped, released=summary.released)
                self.note_archived(summary.archived)

    def merge_page(self, page: JournalPage) -> None:
        self.merge_summary(page)
        for call, record in enumerate(page.records, page.since):
            if call == len(self.records):
                self.append(record)
