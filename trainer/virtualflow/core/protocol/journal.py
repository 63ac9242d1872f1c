"""What a job remembers of its script's past, so that a newcomer can catch up with it.

Call n is the script's n-th `vf` call, and script section n is the code before it. The journal goes into checkpoints, so
its messages are part of their format.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from pydantic import Field, model_validator

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.protocol.message import Message
from virtualflow_api.messages import Progress

SMALL_PART_BYTES = 1 << 14
NEWLY_ARCHIVED = 32
"""A summary names the files of this many records, those archived last, and of all that were archived since the last
call began. Members swap summaries at every call."""

Runs = list[int | tuple[int, int]]
"""A set of numbers, in which a pair stands for all from its first to its last."""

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

    performed: Runs
    skipped: Runs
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
    A script may make thousands of calls, so nothing that is done for each call goes through the earlier records.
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
        self._trees: list[Tree] = []
        """Each record as it is stored."""
        self._with_parts: dict[int | None, set[int]] = defaultdict(set)
        """For each model, the calls whose records may still have its state."""
        self._newly_archived: deque[tuple[int, int]] = deque()
        """Each pair is the call during which a record was archived, and that record's own call."""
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
        with self._lock:
            count, with_parts = len(self.records), self._with_parts[record.trained_model]
            # An acting chief needs the state that an owed script section began with.
            for call in [call for call in with_parts if not self._is_owed(call + 1)]:
                archived = {field: name for field, name in self.records[call].archived.items() if field != "parts"}
                self._replace(call, self.records[call].model_copy(update={"parts": None, "archived": archived}))
                with_parts.remove(call)
            if count and not self._is_owed(count):
                last = self.records[-1]
                small = {name: part for name, part in last.script_parts.items() if codec.size(part) <= SMALL_PART_BYTES}
                self._replace(count - 1, last.model_copy(update={"script_parts": small}))
            if record.has_parts:
                with_parts.add(count)
            while len(self._newly_archived) > NEWLY_ARCHIVED and self._newly_archived[0][0] < count:
                self._newly_archived.popleft()
            self._trees.append(record.to_tree())
            self.records.append(record)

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
            for call, names in files.items():
                if self.has_finished(call):
                    before, after = self.records[call], self.records[call].without(names)
                    if after.archived != before.archived:
                        self._replace(call, after)
                        self._newly_archived.append((len(self.records), call))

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
                performed=_runs_of(self.performed),
                skipped=_runs_of(self.skipped),
                numerics=self.numerics,
                generation=self.generation,
                released=sorted(self.released),
                archived={call: self.records[call].archived for _, call in self._newly_archived},
            )

    def page(self, since: int = 0) -> JournalPage:
        with self._lock:
            return JournalPage(**dict(self.summary()), since=since, records=self.records[since:])

    def to_tree(self) -> Tree:
        """Returns `page().to_tree()`, without converting the records again. They must not be changed."""
        with self._lock:
            return self.summary().to_tree() | {"since": 0, "records": self._trees[:]}

    def merge_summary(self, summary: JournalSummary) -> None:
        with self._lock:
            if summary.generation > self.generation:
                self.generation, self.performed, self.released = summary.generation, set(), set()
                self.skipped = {section for section in self.skipped if section <= len(self.records)}
            self.note(numerics=summary.numerics)
            if summary.generation == self.generation:
                self.note(_numbers_in(summary.performed), _numbers_in(summary.skipped), released=summary.released)
                self.note_archived(summary.archived)

    def merge_page(self, page: JournalPage) -> None:
        self.merge_summary(page)
        for call, record in enumerate(page.records, page.since):
            if call == len(self.records):
                self.append(record)

    def _is_owed(self, script_section: int) -> bool:
        return script_section in self.skipped and script_section not in self.performed

    def _replace(self, call: int, record: CallRecord) -> None:
        self.records[call], self._trees[call] = record, record.to_tree()


def _runs_of(numbers: set[int]) -> Runs:
    firsts, lasts = (sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1))
    return [first if first == last else (first, last) for first, last in zip(firsts, lasts, strict=True)]


def _numbers_in(runs: Runs) -> set[int]:
    return set[int]().union(*([run] if isinstance(run, int) else range(run[0], run[1] + 1) for run in runs))
