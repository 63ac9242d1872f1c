"""What the reconcile wants done."""

from dataclasses import dataclass, field

from virtualflow_api.history import Entry
from virtualflow_api.status import JobStatus
from virtualflow_operator.reconcile.view import Placement


@dataclass(frozen=True)
class Event:
    """A message for the job's owner, which becomes a Kubernetes event or a line of a local job's output."""

    reason: str
    message: str
    warning: bool = False


@dataclass
class Decision:
    """A new status and the actions that go with it. The status is stored first, and nothing is done if that fails."""

    status: JobStatus
    create: dict[int, Placement] = field(default_factory=dict)
    remove: list[int] = field(default_factory=list)
    """The workers to end without waiting for them. Each decision repeats them until they are gone."""
    mark_ready: dict[int, bool] = field(default_factory=dict)
    keep_output: list[int] = field(default_factory=list)
    """Workers whose last output goes into the status before it is stored."""
    events: list[Event] = field(default_factory=list)
    history: list[Entry] = field(default_factory=list)
    """The job's new history entries, other than steps. The status keeps only a thinned record of them."""
    vanished: list[int] = field(default_factory=list)
    """The value of `DesiredState.vanished`."""
    keeper: str | None = None
    """The value of `DesiredState.keeper`."""
    delete_job: bool = False
    wake_seconds: float | None = None
    """The time after which to reconcile again, even if nothing happens."""

    def wake_in(self, seconds: float) -> None:
        self.wake_seconds = seconds if self.wake_seconds is None else min(self.wake_seconds, seconds)
