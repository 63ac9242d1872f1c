"""Runs one loop for each job in the cluster, and keeps their caches true."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from pydantic import ValidationError

from virtualflow_api import tls
from virtualflow_api.job import JOB_LABEL, Job
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.backend import Conflict, PoolSeat
from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.client import JOBS, PODS, Object, Rejected, Unavailable
from virtualflow_operator.kube.jobs.backend import KubeBackend
from virtualflow_operator.kube.jobs.cache import JobCache, version_of
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.kube.nodes.draining import DrainingNodes
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pools.controller import PoolController
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.decision import Decision

log = logging.getLogger(__name__)

current_job: ContextVar[str] = ContextVar("current_job", default="-")
"""The job that a task works on, for the log."""

UPKEEP_SECONDS = 60.0
STUCK_SECONDS = 600.0
ERRORS_BEFORE_STALL = 5
ORPHANS_GRACE_SECONDS = 30

Key = tuple[str, str]
"""A job's namespace and UID. With the namespace, no pod can pass for a worker of another namespace's job."""
Scope = str | None
"""A namespace that the operator serves, or None for all of them."""


class MonitoredLoop(JobLoop):
    """A loop that shows when it hangs, and tells the job's owner when it keeps failing."""

    def __init__(
        self, backend: KubeBackend, key: str, budget: PollBudget, seat: PoolSeat | None, fence: Callable[[], None]
    ) -> None:
        context = functools.cache(partial(tls.client_context, key))  # A job that has no workers needs none.
        super().__init__(backend, budget, lambda address: HttpAgentClient(address, context()), seat)
        self._fence = fence
        self.busy_since: float | None = None
        self._kube = backend
        self._errors = 0

    async def _reconcile(self, job: Job) -> float:
        self.busy_since = time.monotonic()
        try:
            with series.RECONCILE_SECONDS.time():
                delay = await super()._reconcile(job)
        except Conflict:
            raise
        except Exception as error:
            self._errors += 1
            series.RECONCILE_ERRORS.inc()
            if self._errors >= ERRORS_BEFORE_STALL:
                await self._kube.report_stall("ReconcileError", f"The operator keeps failing on this job: {error}")
            raise
        finally:
            self.busy_since = None
        self._errors = 0
        await self._kube.clear_stall()
        return delay

    async def _signal(self, job: Job, decision: Decision) -> bool:
        self._fence()
        return await super()._signal(job, decision)


class Supervisor:
    """A job's loop starts only when its namespace has been listed in full, or it would take live workers as lost."""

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
        self._hurrying: dict[str, asyncio.Task[None]] = {}
        self._caches: defaultdict[Key, JobCache] = defaultdict(JobCache)
        self._loops: dict[Key, tuple[MonitoredLoop, asyncio.Task[None]]] = {}
        self._scopes: set[Scope] = {*namespaces} or {None}
        self._all_jobs: dict[Scope, Cache[Key]] = {}
        self._all_pods: dict[Scope, Cache[Key]] = {}
        self._jobs_listed: set[Scope] = set()
        self._pods_listed: set[Scope] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._pools = PoolController(caches)
        self._budget = PollBudget()
        self.collector = series.StateCollector(self._jobs, lambda: self._pools.known)

    def start(self) -> None:
        if self._settings.disruption_budgets and None in self._scopes:
            self._draining = DrainingNodes(self._collections, self._wake_jobs_on)
            self._tasks.append(self._draining.task)
        for scope in self._scopes:
            self._all_jobs[scope] = jobs = Cache(
                self._collections,
                JOBS,
                self._see_job,
                namespace=scope,
                deleted=self._forget_job,
                listed=partial(self._after_listing_jobs, scope),
            )
            self._all_pods[scope] = pods = Cache(
                self._collections,
                PODS,
                self._see_pod,
                namespace=scope,
                deleted=self._forget_pod,
                listed=partial(self._after_listing_pods, scope),
                labelSelector=JOB_LABEL,
            )
            self._tasks += [jobs.task, pods.task]
        self._tasks.append(asyncio.create_task(self._keep_up()))

    async def stop(self) -> None:
        tasks = self._tasks + self._pools.tasks + [task for _, task in self._loops.values()]
        tasks += self._hurrying.values()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def fault(self) -> str | None:
        """Says what only a restart would cure. An API server that is away is no such thing."""
        if any(task.done() for task in self._tasks):
            return "the listing of jobs and pods has stopped"
        if any(task.done() for task in self._pools.tasks):
            return "the planning of pools has stopped"
        for (namespace, uid), (loop, _) in self._loops.items():
            if loop.busy_since is not None and time.monotonic() - loop.busy_since > STUCK_SECONDS:
                return f"the reconcile of job {uid} in {namespace} has hung"
        return None

    def _jobs(self) -> list[Job]:
        """One for each name: a new job may be seen before the deletion of its namesake."""
        jobs = {}
        for cache in self._caches.values():
            with contextlib.suppress(ValidationError):
                if cache.job and not cache.deleted:
                    job = cache.parsed()
                    jobs[job.metadata.namespace, job.metadata.name] = job
        return list(jobs.values())

    def _see_job(self, job: Object) -> Key:
        key = job["metadata"]["namespace"], job["metadata"]["uid"]
        self._caches[key].see_job(job)
        self._pools.allocation_of(self._caches[key])
        self._ensure_loop(key)
        return key

    def _forget_job(self, job: Object) -> None:
        self._caches[job["metadata"]["namespace"], job["metadata"]["uid"]].forget_job()

    def _see_pod(self, pod: Object) -> Key | None:
        if not (found := worker_of(pod)):
            return None
        if JOB_LABEL not in pod["metadata"]["labels"]:  # As a watch with our selector would tell it.
            self._forget_pod(pod)
            return None
        key = pod["metadata"]["namespace"], found[0]
        self._caches[key].see_pod(found[1], pod)
        self._pools.allocation_of(self._caches[key])
        self._hurry_if_orphaned(self._caches[key], found[1])
        return key

    def _wake_jobs_on(self, nodes: set[str]) -> None:
        for cache in self._caches.values():
            if any(pod.node in nodes for pod in cache.pods.values()):
                cache.wake()

    def _hurry_if_orphaned(self, cache: JobCache, worker: int) -> None:
        """Our long grace period is for a handover. Under `sh -c` no SIGTERM arrives, and a pod would sit it out."""
        pod, job = cache.pods.get(worker), cache.job
        if not (cache.deleted and job and pod) or (pod.grace_seconds or 0) <= ORPHANS_GRACE_SECONDS:
            return
        if pod.uid in self._hurrying or "terminationGracePeriodSeconds" in job["spec"]["template"]["spec"]:
            return

        async def hurry() -> None:
            path = PODS.path(job["metadata"]["namespace"], f"{job['metadata']['name']}-{worker}")
            options = {"gracePeriodSeconds": ORPHANS_GRACE_SECONDS, "preconditions": {"uid": pod.uid}}
            with contextlib.suppress(Rejected, Unavailable):
                await self._client.request("DELETE", path, options)
            del self._hurrying[pod.uid]

        self._hurrying[pod.uid] = asyncio.create_task(hurry())

    def _forget_pod(self, pod: Object) -> None:
        if found := worker_of(pod):
            self._caches[pod["metadata"]["namespace"], found[0]].forget_pod(found[1])

    def _after_listing_jobs(self, scope: Scope, version: int) -> None:
        """What a listing lacks has been deleted, unless the answer to one of our own requests is newer than it."""
        for key, cache in self._caches_in(scope):
            if cache.job and not self._is_watched(key) and version_of(cache.job) <= version:
                cache.forget_job()
        self._jobs_listed.add(scope)
        self._start_loops(scope)

    def _after_listing_pods(self, scope: Scope, version: int) -> None:
        listed = self._all_pods[scope].items or {}
        for _, cache in self._caches_in(scope):
            for worker, cached in list(cache.pods.items()):
                if cached.uid not in listed and cached.version <= version:
                    cache.forget_pod(worker)
        self._pods_listed.add(scope)
        self._start_loops(scope)

    def _scope_of(self, key: Key) -> Scope:
        return None if None in self._scopes else key[0]

    def _caches_in(self, scope: Scope) -> list[tuple[Key, JobCache]]:
        return [(key, cache) for key, cache in self._caches.items() if self._scope_of(key) == scope]

    def _is_listed(self, scope: Scope) -> bool:
        return scope in self._jobs_listed and scope in self._pods_listed

    def _is_watched(self, key: Key) -> bool:
        """Whether the job exists as far as events and listings have told."""
        return key[1] in (self._all_jobs[self._scope_of(key)].items or {})

    def _start_loops(self, scope: Scope) -> None:
        for key, _ in self._caches_in(scope):
            self._ensure_loop(key)
        if self._is_listed(scope) and not self._pools.tasks:
            self._pools.start(served=None in self._scopes)

    def _ensure_loop(self, key: Key) -> None:
        cache = self._caches[key]
        if key in self._loops or cache.job is None or cache.deleted or not self._is_listed(self._scope_of(key)):
            return
        secret = job_key(self._key, key[1])
        allocation = self._pools.allocation_of(cache)
        backend = KubeBackend(self._client, cache, secret, self._settings, allocation, self._draining)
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
            if (cache := self._caches[key]).deleted and (allocation := self._pools.allocation_of(cache)):
                allocation.leave()
            for worker in cache.pods:
                self._hurry_if_orphaned(cache, worker)

    async def _keep_up(self) -> None:
        """Does what no event asks for: notices slow starts, restarts loops that crashed, and drops unused caches."""
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            for key, cache in list(self._caches.items()):
                cache.reread_starting_pods()
                self._ensure_loop(key)
                # A deleted job's cache stays until an event or listing says so too, or a late event would revive it.
                gone = (cache.deleted or cache.job is None) and not self._is_watched(key)
                if gone and not cache.pods and key not in self._loops:
                    self._pools.release(self._caches.pop(key))
