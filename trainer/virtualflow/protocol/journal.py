"""What a job remembers of its script's past, so that a newcomer can catch up with it.

Call n is the script's n-th `vf` call, and stretch n is the code before it. The journal goes into checkpoints, so its
tree is part of their format.
"""

import dataclasses
import threading
from dataclasses import dataclass

from virtualflow.task import Tree
from virtualflow_api.messages import Progress


@dataclass(frozen=True)
class Record:
    """A finished call."""

    fingerprint: dict[str, str]
    result: Tree
    progress: Tree
    """The job's progress when the call ended."""
    subject: int | None
    """The first call that changed the same model."""
    parts: Tree
    """The final state, or None once a later call has changed the same model."""
    chief: int | None
    """Who was chief when the call ended, and so for the stretch after it."""


class Journal:
    """Changed by the training thread, and read by the board's."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.performed: set[int] = set()
        """Stretches that a chief has run to their end."""
        self.skipped: set[int] = set()
        """Stretches in which a worker was told that it is not the chief."""
        self.numerics: list[dict[str, str]] = []
        """Every kind of numerics that has taken part."""
        self._lock = threading.Lock()

    @property
    def owed(self) -> set[int]:
        return self.skipped - self.performed

    @property
    def progress(self) -> Progress:
        return Progress.model_validate(self.records[-1].progress) if self.records else Progress()

    def append(self, record: Record) -> None:
        # A stand-in needs the state that an owed stretch began with.
        def superseded(call: int, old: Record) -> bool:
            return old.parts is not None and old.subject == record.subject and call + 1 not in self.owed

        kept = [dataclasses.replace(r, parts=None) if superseded(c, r) else r for c, r in enumerate(self.records)]
        self.records = [*kept, record]

    def summary(self) -> Tree:
        with self._lock:
            return {"performed": sorted(self.performed), "skipped": sorted(self.skipped), "numerics": self.numerics}

    def save(self, since: int = 0) -> Tree:
        return {**self.summary(), "since": since, "records": [vars(record) for record in self.records[since:]]}

    def merge(self, saved: Tree) -> None:
        """Takes in a summary, a saved journal, or any part of either."""
        with self._lock:
            self.performed = self.performed.union(saved.get("performed", ()))
            self.skipped = self.skipped.union(saved.get("skipped", ()))
            self.numerics = self.numerics + [n for n in saved.get("numerics", ()) if n not in self.numerics]
        for call, record in enumerate(saved.get("records", ()), saved.get("since", 0)):
            if call == len(self.records):
                self.append(Record(**record))
