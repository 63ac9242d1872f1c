"""The real `JobLoop`, on a backend whose cache can lag and whose requests can fail, in a process that can restart."""

import asyncio
from collections import Counter
from collections.abc import Callable

from testbed.simulation.cluster import Cluster
from testbed.simulation.host import SimulatedAgentClient
from testbed.simulation.world import World
from virtualflow_api.history import Entry
from virtualflow_api.job import Job
from virtualflow_api.status import JobStatus
from virtualflow_operator.control.backend import Conflict
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import Keeper, NetworkTrust, Placement, Worker


class ApiUnavailable(Exception):
    """A request to the API server has failed, before or after it took effect."""


class Operator:
    """The operator's process, which faults can stop, start, slow down and cut off."""

    def __init__(self, world: World, cluster: Cluster) -> None:
        self.lag = 0.0
        """The seconds by which the watch is late."""
        self.failure = 0.0
        """The chance that a request fails, before or after it has taken effect."""
        self.mishaps: Counter[str] = Counter()
        self.world = world
        self.cluster = cluster
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self.task:
            return
        cluster, backend = self.cluster, CachingBackend(self)
        loop = JobLoop(
            backend,
            PollBudget(),
            lambda address: SimulatedAgentClient(cluster.hosts[int(address)]),
            now=self.world.now,
        )
        self._watcher = lambda pod: backend.watch(pod, loop.wake)
        cluster.watchers.append(self._watcher)
        self.task = self.world.loop.create_task(loop.run())

    def stop(self) -> None:
        if self.task:
            self.cluster.watchers.remove(self._watcher)
            self.task.cancel()
            self.task = None


class CachingBackend:
    """Keeps the promises of `Backend`, and no more: it knows its own writes, and all else from the watch."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._world, self._cluster = operator.world, operator.cluster
        self._job = self._cluster.job
        self._pods: dict[int, Worker | None] = dict(self._cluster.pods)
        self._versions: dict[int | None, int] = {}
        self._watched_until = 0.0
        self._in_doubt: list[int | None] = []
        self._removed: set[int] = set()

    def watch(self, pod: int | None, wake: Callable[[], None]) -> None:
        see = self._snapshot(pod)
        self._operator.mishaps["stale event"] += self._operator.lag > 0
        self._watched_until = max(self._watched_until, self._world.loop.time() + self._operator.lag) + 0.002
        self._world.loop.call_at(self._watched_until, lambda: (see(), wake()))

    async def read_job(self) -> Job:
        await asyncio.sleep(0.001)
        while self._in_doubt:
            await self._request(self._in_doubt[-1], lambda: None)
            self._in_doubt.pop()
        return self._job

    async def list_workers(self, job: Job) -> list[Worker]:
        return [pod for pod in self._pods.values() if pod]

    def network(self, job: Job) -> NetworkTrust:
        return NetworkTrust()

    async def start_keeper(self, job: Job) -> Keeper:
        await self._cross_network()
        return Keeper(self._cluster.start_keeper())

    async def write_status(self, job: Job, status: JobStatus) -> None:
        def write() -> None:
            if job.metadata.resource_version != self._cluster.job.metadata.resource_version:
                raise Conflict
            self._cluster.write_status(status)

        await self._write(None, write)

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        await self._write(worker, lambda: self._cluster.create_pod(worker))

    async def remove_worker(self, job: Job, worker: int) -> None:
        if worker not in self._removed:
            await self._request(worker, lambda: self._cluster.delete_pod(worker, grace_seconds=1))
            self._removed.add(worker)

    async def read_output(self, job: Job, worker: int) -> str:
        return f"the last words of worker {worker}"

    def keep_log(self, job: Job, worker: int) -> None:
        pass

    async def emit(self, job: Job, event: Event) -> None:
        self._world.note(f"event {event.reason}: {event.message}")
        if event.warning:
            self._world.on_trouble(event.reason)

    def record(self, entries: list[Entry]) -> None:
        pass

    async def delete_job(self, job: Job) -> None:
        raise AssertionError("the job has no time to live")

    async def _write(self, pod: int | None, change: Callable[[], None]) -> None:
        self._in_doubt.append(pod)
        await self._request(pod, change)
        self._in_doubt.pop()

    async def _request(self, pod: int | None, change: Callable[[], None]) -> None:
        await self._cross_network()
        change()
        see = self._snapshot(pod)
        await self._cross_network()
        see()

    async def _cross_network(self) -> None:
        self._world.on_point("api", None)
        await asyncio.sleep(self._world.chance.uniform(0.001, 0.02))
        if self._world.chance.random() < self._operator.failure:
            self._operator.mishaps["request failed"] += 1
            raise ApiUnavailable

    def _snapshot(self, pod: int | None) -> Callable[[], None]:
        """Returns what puts the job or pod, as it is now, into the cache."""
        version, job, worker = self._cluster.version, self._cluster.job, self._cluster.pods.get(pod)

        def see() -> None:
            if version > self._versions.get(pod, -1):
                self._versions[pod] = version
                if pod is None:
                    self._job = job
                else:
                    self._pods[pod] = worker

        return see
