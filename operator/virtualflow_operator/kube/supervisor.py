"""Runs one control loop for each job in the cluster, beside the controller of the pools."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar

from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.kube.caches import Caches
from virtualflow_operator.kube.jobs.backend import KubeBackend
from virtualflow_operator.kube.jobs.index import JobIndex, Key, Scope
from virtualflow_operator.kube.jobs.monitored_loop import MonitoredLoop
from virtualflow_operator.kube.jobs.orphans import Orphans
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.kube.nodes.draining import DrainingNodes
from virtualflow_operator.kube.pools.controller import PoolController
from virtualflow_operator.kube.settings import OperatorSettings

log = logging.getLogger(__name__)

current_job: ContextVar[str] = ContextVar("current_job", default="-")
"""The name of the job that the current task works on, which each log line shows."""

UPKEEP_SECONDS = 60.0
STUCK_SECONDS = 600.0


class Supervisor:
    """Starts and stops the jobs' loops, and says when one has hung.

    A loop starts only when its namespace has been listed in full, or it would take live workers as lost.
    """

    def __init__(
        self,
        caches: Caches,
        key: bytes,
        namespaces: list[str],
        settings: OperatorSettings,
        fence: Callable[[], None] = lambda: None,
    ) -> None:
        self._collections = caches
        self._client = caches.client
        self._key = key
        self._settings = settings
        self._fence = fence
        self._draining: DrainingNodes | None = None
        self._orphans = Orphans(caches.client)
        self._index = JobIndex(caches, namespaces, self._saw_job, self._saw_pod, self._start_loops)
        self._loops: dict[Key, tuple[MonitoredLoop, asyncio.Task[None]]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._pools = PoolController(caches)
        self._budget = PollBudget()
        self.collector = series.StateCollector(self._index.jobs, lambda: self._pools.known)

    def start(self) -> None:
        if self._settings.disruption_budgets and None in self._index.scopes:
            self._draining = DrainingNodes(self._collections, self._wake_jobs_on)
            self._tasks.append(self._draining.task)
        self._tasks += [*self._index.start(), asyncio.create_task(self._keep_up())]

    async def stop(self) -> None:
        tasks = self._tasks + self._pools.tasks + [task for _, task in self._loops.values()]
        tasks += self._orphans.tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def fault(self) -> str | None:
        """Describes a fault that only a restart would cure, if there is one. An unreachable API server is none."""
        if any(task.done() for task in self._tasks):
            return "the listing of jobs and pods has stopped"
        if any(task.done() for task in self._pools.tasks):
            return "the planning of pools has stopped"
        for (namespace, uid), (loop, _) in self._loops.items():
            if loop.busy_since is not None and time.monotonic() - loop.busy_since > STUCK_SECONDS:
                return f"the reconcile of job {uid} in {namespace} has hung"
        return None

    def _saw_job(self, key: Key) -> None:
        self._pools.allocation_of(self._index.caches[key])
        self._ensure_loop(key)

    def _saw_pod(self, key: Key, worker: int) -> None:
        self._pools.allocation_of(self._index.caches[key])
        self._orphans.hurry_if_orphaned(self._index.caches[key], worker)

    def _wake_jobs_on(self, nodes: set[str]) -> None:
        for cache in self._index.caches.values():
            if any(pod.node in nodes for pod in cache.pods.values()):
                cache.wake()

    def _start_loops(self, scope: Scope) -> None:
        for key, _ in self._index.caches_in(scope):
            self._ensure_loop(key)
        if self._index.is_listed(scope) and not self._pools.tasks:
            self._pools.start(served=None in self._index.scopes)

    def _ensure_loop(self, key: Key) -> None:
        cache = self._index.caches[key]
        if (
            key in self._loops
            or cache.job is None
            or cache.deleted
            or not self._index.is_listed(self._index.scope_of(key))
        ):
            return
        secret = job_key(self._key, key[1])
        allocation = self._pools.allocation_of(cache)
        pool_nodes = allocation.pool.node_selector if allocation else None
        backend = KubeBackend(self._client, cache, secret, self._settings, pool_nodes, self._draining)
        loop = MonitoredLoop(backend, secret, self._budget, allocation, self._fence)
        cache.wake = loop.wake
        self._loops[key] = loop, asyncio.create_task(self._run(key, loop, cache.job["metadata"]["name"]))

    async def _run(self, key: Key, loop: MonitoredLoop, name: str) -> None:
        current_job.set(f"{key[0]}/{name}")
        try:
            await loop.run()
        except Exception:
            log.exception("the job's loop ended; it starts again within a minute")
        finally:
            del self._loops[key]
            if (cache := self._index.caches[key]).deleted and (allocation := self._pools.allocation_of(cache)):
                allocation.leave()
            for worker in cache.pods:
                self._orphans.hurry_if_orphaned(cache, worker)

    async def _keep_up(self) -> None:
        """Does what no event asks for: notices slow starts, restarts loops that crashed, and drops unused caches."""
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            for key, cache in list(self._index.caches.items()):
                cache.reread_starting_pods()
                self._ensure_loop(key)
                # A deleted job's cache stays until an event or listing says so too, or a late event would revive it.
                gone = (cache.deleted or cache.job is None) and not self._index.is_watched(key)
                if gone and not cache.pods and key not in self._loops:
                    self._pools.release(self._index.caches.pop(key))
