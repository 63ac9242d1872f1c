"""What a job remembers of its script's past, so that a newcomer can catch up with it.

Call n is the script's n-th `vf` call, and stretch n is the code before it. The journal goes into checkpoints, so its
messages are part of their format.
"""

import threading
from collections.abc import Iterable

from virtualflow.codec import Tree
from virtualflow.protocol.message import Message
from virtualflow_api.messages import Progress


class CallRecord(Message):
    """A finished call."""

    fingerprint: dict[str, str]
    result: Tree
    progress: dict[str, Tree]
    """The job's `Progress` when the call ended."""
    subject: int | None
    """The first call that changed the same model."""
    parts: dict[str, Tree] | None
    """The final state, or None once a later call has changed the same model."""
    chief: int | None
    """Who was chief when the call ended, and so for the stretch after it."""


class JournalSummary(Message):
    performed: list[int]
    skipped: list[int]
    numerics: list[dict[str, str]]


class JournalPage(JournalSummary):
    since: int
    """The index of the first record."""
    records: list[CallRecord]


class Journal:
    """Changed by the script's thread, and read by the board's."""

    def __init__(self) -> None:
        self.records: list[CallRecord] = []
        self.performed: set[int] = set()
        """Stretches that a chief has run to their end."""
        self.skipped: set[int] = set()
        """Stretches in which a worker was told that it is not the chief."""
        self.numerics: list[dict[str, str]] = []
        """Every kind of numerics that has taken part."""
        self._lock = threading.Lock()

    @property
    def owed(self) -> set[int]:
        """Stretches whose chief-only code has yet to be run."""
        return self.skipped - self.performed

    @property
    def progress(self) -> Progress:
        return Progress.model_validate(self.records[-1].progress) if self.records else Progress()

    def has_finished(self, call: int) -> bool:
        return call < len(self.records)

    def append(self, record: CallRecord) -> None:
        # A stand-in needs the state that an owed stretch began with.
        def superseded(call: int, old: CallRecord) -> bool:
            return old.parts is not None and old.subject == record.subject and call + 1 not in self.owed

        kept = [r.model_copy(update={"parts": None}) if superseded(c, r) else r for c, r in enumerate(self.records)]
        self.records = [*kept, record]

    def note(
        self, performed: Iterable[int] = (), skipped: Iterable[int] = (), numerics: Iterable[dict[str, str]] = ()
    ) -> None:
        with self._lock:
            self.performed = self.performed.union(performed)
            self.skipped = self.skipped.union(skipped)
            self.numerics = self.numerics + [kind for kind in numerics if kind not in self.numerics]

    def summary(self) -> JournalSummary:
        with self._lock:
            return JournalSummary(
                performed=sorted(self.performed), skipped=sorted(self.skipped), numerics=self.numerics
            )

    def page(self, since: int = 0) -> JournalPage:
        return JournalPage(**dict(self.summary()), since=since, records=self.records[since:])

    def merge_summary(self, summary: JournalSummary) -> None:
        self.note(summary.performed, summary.skipped, summary.numerics)

    def merge_page(self, page: JournalPage) -> None:
        self.merge_summary(page)
        for call, record in enumerate(page.records, page.since):
            if call == len(self.records):
                self.append(record)
