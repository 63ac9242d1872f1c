"""The control loop's `Backend` for a job in a Kubernetes cluster."""

from virtualflow_api.history import Entry
from virtualflow_api.job import Job
from virtualflow_api.status import JobStatus
from virtualflow_operator.kube.client import Client
from virtualflow_operator.kube.jobs.cache import JobCache
from virtualflow_operator.kube.jobs.crash_logs import CrashLogs
from virtualflow_operator.kube.jobs.disruption_budget import DisruptionBudget
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.jobs.isolation import network_trust, secret_name
from virtualflow_operator.kube.jobs.stored import StoredJob
from virtualflow_operator.kube.jobs.workers import PoolNodes, WorkerPods
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.kube.nodes.draining import DrainingNodes
from virtualflow_operator.kube.pods.keeper import start_keeper
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import Keeper, NetworkTrust, Placement, Worker


class KubeBackend:
    """Passes each call to the part that owns that resource. Reads come from the cache, so an idle job costs nothing."""

    def __init__(
        self,
        client: Client,
        cache: JobCache,
        key: str,
        settings: OperatorSettings,
        pool_nodes: PoolNodes | None,
        draining: DrainingNodes | None,
    ) -> None:
        assert cache.job is not None
        self._client = client
        self._key = key
        self._settings = settings
        self._events = Events(client, cache.job["metadata"])
        self.stored = StoredJob(client, cache, self._events)
        self._pods = WorkerPods(client, cache, self._events, key, settings, pool_nodes, draining)
        self.crash_logs = CrashLogs(client, self._events, key, lambda: cache.wake())
        self._budget = DisruptionBudget(client, self._events, settings.disruption_budgets)

    async def read_job(self) -> Job | None:
        return await self.stored.read()

    async def write_status(self, job: Job, status: JobStatus) -> None:
        # The budget comes first: if it fails, the status is unchanged, and the next reconcile tries both again.
        await self._budget.update(job, status.ledger.guarded)
        await self.stored.write_status(job, status)

    async def delete_job(self, job: Job) -> None:
        await self.stored.delete(job)

    async def list_workers(self, job: Job) -> list[Worker]:
        return await self._pods.list_workers(job)

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        await self._pods.create_worker(job, worker, placement)

    async def remove_worker(self, job: Job, worker: int) -> None:
        if not self.crash_logs.needs_pod(worker):
            await self._pods.remove_worker(job, worker)

    async def mark_ready(self, job: Job, worker: int, ready: bool) -> None:
        await self._pods.mark_ready(job, worker, ready)

    async def read_output(self, job: Job, worker: int) -> str:
        return await self._pods.read_output(job, worker)

    def keep_log(self, job: Job, worker: int) -> None:
        self.crash_logs.keep(job, worker)

    def network(self, job: Job) -> NetworkTrust:
        return network_trust(job, self._settings)

    async def start_keeper(self, job: Job) -> Keeper:
        return await start_keeper(self._client, job, secret_name(job, self._key))

    async def emit(self, job: Job, event: Event) -> None:
        await self._events.post(event)

    def record(self, entries: list[Entry]) -> None:
        series.count(entries)
