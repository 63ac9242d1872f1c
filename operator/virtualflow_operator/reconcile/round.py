"""One pass of the reconcile: its inputs, and the decision that the policies fill in."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from virtualflow_api.job import Job
from virtualflow_api.messages import Report, State
from virtualflow_api.status import Condition, JobStatus
from virtualflow_operator.reconcile.decision import Decision, Event
from virtualflow_operator.reconcile.view import View, Worker

MAX_EVENTS_ALIKE = 10


class Round:
    """The state that the policies share during one pass.

    Each list of workers is built anew when it is asked for, so a loop over workers must not ask for one.
    """

    def __init__(self, job: Job, granted: int, view: View, now: datetime) -> None:
        self.job = job
        self.spec = job.spec
        self.size = 0 if job.spec.suspend else granted
        self.refusal = view.refusal
        self.share = view.share
        self.network = view.network
        self.keeper = view.keeper
        self.now = now
        self.workers = {worker.id: worker for worker in sorted(view.workers, key=lambda worker: worker.id)}
        self.status = JobStatus.model_validate(job.status.model_dump())  # This is faster than a deep copy.
        self.ledger = self.status.ledger
        self.decision = Decision(self.status)
        self.moving: set[int] = set()
        """The members that are to give way to new workers."""
        self._retired = set(self.ledger.retired)
        self._named = {peer.id for peer in self.status.membership.peers + self.status.membership.standbys}
        self._reasons: Counter[str] = Counter()

    @property
    def active(self) -> list[Worker]:
        """The workers that have neither ended nor been retired."""
        return [w for w in self.workers.values() if not w.exit and w.id not in self._retired]

    def among(self, wanted: Iterable[int]) -> list[Worker]:
        wanted = set(wanted)
        return [worker for worker in self.active if worker.id in wanted]

    @property
    def members(self) -> list[Worker]:
        return self.among(self.status.membership.member_ids)

    @property
    def leavers(self) -> list[Worker]:
        return self.among(self.status.membership.leaver_ids)

    @property
    def newcomers(self) -> list[Worker]:
        known = {peer.id for peer in self.status.membership.peers}
        return [worker for worker in self.active if worker.id not in known]

    @property
    def standbys(self) -> list[Worker]:
        """The workers that are too slow for the group. Each is also a leaving worker at first, and then a newcomer."""
        return self.among(self.status.membership.standby_ids)

    @property
    def staff(self) -> list[Worker]:
        """The workers that count towards the job's size."""
        return self.members + also_in(self.leavers, self.standbys) + self.newcomers

    def vanished(self, worker: Worker) -> bool:
        """Returns whether the worker's process is gone, though its exit code has not arrived yet."""
        return worker.contact.refused and self.has_answered(worker)

    def has_answered(self, worker: Worker) -> bool:
        return bool(worker.contact.report) or worker.id in self._named

    def name(self, worker: Worker) -> str:
        return self.job.worker_name(worker.id)

    def is_retired(self, worker: Worker) -> bool:
        return worker.id in self._retired

    def retire(self, worker: Worker) -> None:
        """Marks a worker as accounted for, so that it is dismissed and never joins again."""
        if worker.id not in self._retired:
            self._retired.add(worker.id)
            self.ledger.retired.append(worker.id)

    def event(self, reason: str, message: str, warning: bool = False) -> None:
        self._reasons[reason] += 1
        if self._reasons[reason] <= MAX_EVENTS_ALIKE:
            self.decision.events.append(Event(reason, message, warning))

    def set_condition(self, type: str, holds: bool, reason: str, message: str = "") -> bool:
        """Sets a condition, and returns whether its truth or its reason changed."""
        old = self.status.condition(type)
        new = Condition(
            type=type,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=self.timestamp,
        )
        if old is None:
            self.status.conditions.append(new)
            return True
        if old.status == new.status:
            new.last_transition_time = old.last_transition_time
        self.status.conditions[self.status.conditions.index(old)] = new
        return (old.status, old.reason) != (new.status, new.reason)

    def clear_condition(self, type: str, reason: str) -> None:
        if (condition := self.status.condition(type)) and condition.status == "True":
            self.set_condition(type, False, reason)

    def warn(self, type: str, reason: str, message: str) -> None:
        if self.set_condition(type, True, reason, message):
            self.event(type, message, warning=True)

    @property
    def timestamp(self) -> datetime:
        return self.now.replace(microsecond=0)

    def has_passed(self, moment: datetime) -> bool:
        """Returns whether the moment has passed. If it has not, the reconcile runs again when it does."""
        if moment > self.now:
            self.decision.wake_in((moment - self.now).total_seconds())
        return moment <= self.now


def ids(workers: Iterable[Worker]) -> set[int]:
    return {worker.id for worker in workers}


def also_in(workers: Iterable[Worker], others: Iterable[Worker]) -> list[Worker]:
    wanted = ids(others)
    return [worker for worker in workers if worker.id in wanted]


def without(workers: Iterable[Worker], others: Iterable[Worker]) -> list[Worker]:
    unwanted = ids(others)
    return [worker for worker in workers if worker.id not in unwanted]


def report_of(worker: Worker) -> Report:
    """Returns the worker's last report, or else that of a worker that has only just started."""
    return worker.contact.report or Report(id=worker.id)


def is_finished(worker: Worker) -> bool:
    return report_of(worker).state == State.FINISHED


def is_leaving(worker: Worker) -> bool:
    return worker.disrupted or report_of(worker).leaving
