"""What the reconcile wants done."""

from dataclasses import dataclass, field

from virtualflow_api.history import Entry
from virtualflow_api.status import JobStatus
from virtualflow_operator.reconcile.view import Placement


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass
class Decision:
    """The status is stored first. Nothing else may be done unless that succeeds."""

    status: JobStatus
    create: dict[int, Placement] = field(default_factory=dict)
    remove: list[int] = field(default_factory=list)
    """Workers to end without waiting for them. Repeated until they are gone."""
    mark_ready: dict[int, bool] = field(default_factory=dict)
    keep_output: list[int] = field(default_factory=list)
    """Workers whose last output goes into the status before it is stored."""
    events: list[Event] = field(default_factory=list)
    history: list[Entry] = field(default_factory=list)
    """What has happened besides steps. The status keeps only a thinned record of it."""
    vanished: list[int] = field(default_factory=list)
    keeper: str | None = None
    """These two go into the workers' `Orders`."""
    delete_job: bool = False
    wake_seconds: float | None = None
    """Reconcile again after this long, even if nothing happens."""

    def wake_in(self, seconds: float) -> None:
        self.wake_seconds = seconds if self.wake_seconds is None else min(self.wake_seconds, seconds)
