"""What the control loop needs from the place where a job runs."""

from typing import Protocol

from virtualflow_api.history import Entry
from virtualflow_api.job import Job
from virtualflow_api.status import JobStatus
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import Keeper, NetworkTrust, Obstacle, Placement, Share, Worker


class Conflict(Exception):
    """The job has changed since it was read. The next `read_job` must return the newer one."""


class Refused(Exception):
    """A worker cannot be created, and asking again at once would not help."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.message)
        self.obstacle = obstacle


class PoolSeat(Protocol):
    """A job's place in its pool."""

    def share(self, job: Job) -> Share:
        """Returns the job's share, and ends its last reservation. It is called right after `list_workers`."""

    def reserve(self, job: Job, workers: int) -> None:
        """Takes some of the share's room. Nothing is awaited in between, so no other job can have taken it."""


class Backend(Protocol):
    """The cluster or machine on which one job runs.

    Calls never overlap. After an exception that is not named here, the loop backs off and starts over.
    """

    async def read_job(self) -> Job | None:
        """Returns the job, no older than this backend's last write, or None once it is deleted."""

    async def list_workers(self, job: Job) -> list[Worker]:
        """Returns every worker that exists, including those just created. A member left out is taken as lost."""

    def network(self, job: Job) -> NetworkTrust:
        """Says what the job's network must show before its workers may use NCCL."""

    async def start_keeper(self, job: Job) -> Keeper:
        """Starts the job's keeper unless it has one, and tells how far that has got."""

    async def write_status(self, job: Job, status: JobStatus) -> None:
        """Replaces the status, or raises `Conflict` if `job` is out of date."""

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        """Starts a worker with its `WorkerConfig` and the job's key, or raises `Refused`."""

    async def remove_worker(self, job: Job, worker: int) -> None:
        """Ends a worker within a second or so. It is asked again for as long as the worker is listed."""

    async def mark_ready(self, job: Job, worker: int, ready: bool) -> None:
        """Marks whether a worker holds the state. It is called only for a worker whose `ready` is not None."""

    async def read_output(self, job: Job, worker: int) -> str:
        """Returns the end of a worker's output, if that would be lost with it. It gives up soon. Calls may overlap."""

    def keep_log(self, job: Job, worker: int) -> None:
        """Begins to save a crashed worker's whole log in the job's storage, if that would be lost with the worker."""

    async def emit(self, job: Job, event: Event) -> None:
        """Tells the job's owner of an event."""

    def record(self, entries: list[Entry]) -> None:
        """Takes note of changes of the mapping, resizes, crashes and checkpoints. It hears of each only once."""

    async def delete_job(self, job: Job) -> None:
        """Deletes a finished job whose time to live has passed."""
