"""Runs one loop for each job in the cluster, and keeps their caches true."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from contextvars import ContextVar

from pydantic import ValidationError

from virtualflow_api.job import JOB_LABEL, Job
from virtualflow_operator.control.backend import Conflict, PoolSeat
from virtualflow_operator.control.credentials import job_credentials
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.kube import metrics
from virtualflow_operator.kube.backend import KubeBackend
from virtualflow_operator.kube.cache import JobCache, version_of
from virtualflow_operator.kube.client import JOBS, PODS, Client, Object, Rejected, Unavailable
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pools import Pools

log = logging.getLogger(__name__)

current_job: ContextVar[str] = ContextVar("current_job", default="-")
"""The job that a task works on, for the log."""

RELIST_SECONDS = 60.0
RELIST_PAUSE_SECONDS = 3.0
RELIST_REST = 5
"""A listing that only checks the watches leaves this many times its own time to the jobs."""
STUCK_SECONDS = 600.0
ERRORS_BEFORE_STALL = 5

Key = tuple[str, str]
"""A job's namespace and UID. With the namespace, no pod can pass for a worker of another namespace's job."""


class WatchedLoop(JobLoop):
    """A loop that shows when it hangs, and tells the job's owner when it keeps failing."""

    def __init__(self, backend: KubeBackend, token: str, budget: PollBudget, seat: PoolSeat | None) -> None:
        super().__init__(backend, token, budget, seat)
        self.busy_since: float | None = None
        self._kube = backend
        self._errors = 0

    async def _reconcile(self, job: Job) -> float:
        self.busy_since = time.monotonic()
        try:
            with metrics.RECONCILE_SECONDS.time():
                delay = await super()._reconcile(job)
        except Conflict:
            raise
        except Exception as error:
            self._errors += 1
            metrics.RECONCILE_ERRORS.inc()
            if self._errors >= ERRORS_BEFORE_STALL:
                await self._kube.report_stall("ReconcileError", f"The operator keeps failing on this job: {error}")
            raise
        finally:
            self.busy_since = None
        self._errors = 0
        await self._kube.clear_stall()
        return delay


class Supervisor:
    """A job's loop starts only when its namespace has been listed in full, or it would take live workers as lost."""

    def __init__(self, client: Client, key: bytes, namespaces: list[str], operator_namespace: str | None) -> None:
        self._client = client
        self._key = key
        self._operator_namespace = operator_namespace
        self._caches: defaultdict[Key, JobCache] = defaultdict(JobCache)
        self._loops: dict[Key, tuple[WatchedLoop, asyncio.Task[None]]] = {}
        # A scope is a namespace, or None for all of them.
        scopes: list[str | None] = [*namespaces] or [None]
        self._relist = {scope: asyncio.Event() for scope in scopes}
        self._listed: set[str | None] = set()
        self._listers: list[asyncio.Task[None]] = []
        self._ready = asyncio.Event()
        self._pools = Pools(client)
        self._budget = PollBudget()
        self.census = metrics.Census(self._jobs, lambda: self._pools.known)

    async def start(self) -> None:
        """Returns after the first full listing."""
        self._listers = [asyncio.create_task(self._keep_listing(scope)) for scope in self._relist]
        await self._ready.wait()
        self._pools.start(served=None in self._relist)

    async def stop(self) -> None:
        tasks = self._listers + self._pools.tasks + [task for _, task in self._loops.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def see_job(self, job: Object, deleted: bool = False) -> Key:
        key = job["metadata"]["namespace"], job["metadata"]["uid"]
        if deleted:
            self._caches[key].forget_job()
        else:
            self._caches[key].see_job(job)
            self._pools.seat(self._caches[key])
            self._ensure_loop(key)
        return key

    def see_pod(self, pod: Object, deleted: bool = False) -> None:
        if found := worker_of(pod):
            cache = self._caches[pod["metadata"]["namespace"], found[0]]
            if deleted:
                cache.forget_pod(found[1])
            else:
                cache.see_pod(found[1], pod)
                self._pools.seat(cache)

    def watch_restarted(self, namespace: str) -> None:
        """A watch that starts over tells what exists, but not what was deleted while it was away."""
        self._relist[namespace if namespace in self._relist else None].set()

    def fault(self) -> str | None:
        """Says what only a restart would cure. An API server that is away is no such thing."""
        if any(lister.done() for lister in self._listers):
            return "the listing of jobs and pods has stopped"
        if any(task.done() for task in self._pools.tasks):
            return "the planning of pools has stopped"
        for (namespace, uid), (loop, _) in self._loops.items():
            if loop.busy_since is not None and time.monotonic() - loop.busy_since > STUCK_SECONDS:
                return f"the reconcile of job {uid} in {namespace} has hung"
        return None

    def _jobs(self) -> list[Job]:
        """By name, since a job may be seen before the deletion of the last one of that name."""
        jobs = {}
        for cache in self._caches.values():
            with contextlib.suppress(ValidationError):
                if cache.job and not cache.deleted:
                    job = cache.parsed()
                    jobs[job.metadata.namespace, job.metadata.name] = job
        return list(jobs.values())

    def _ensure_loop(self, key: Key) -> None:
        cache = self._caches[key]
        if key in self._loops or cache.job is None or cache.deleted or not self._listed & {None, key[0]}:
            return
        credentials = job_credentials(self._key, key[1])
        seat = self._pools.seat(cache)
        backend = KubeBackend(self._client, cache, credentials, self._operator_namespace, seat)
        loop = WatchedLoop(backend, credentials.token, self._budget, seat)
        cache.wake = loop.wake
        self._loops[key] = loop, asyncio.create_task(self._run(key, loop, cache.job["metadata"]["name"]))

    async def _run(self, key: Key, loop: WatchedLoop, name: str) -> None:
        current_job.set(f"{key[0]}/{name}")
        try:
            await loop.run()
        except Exception:
            log.exception("the job's loop ended; the next listing starts it again")
        finally:
            del self._loops[key]
            if (cache := self._caches[key]).deleted and (seat := self._pools.seat(cache)):
                seat.leave()

    async def _keep_listing(self, scope: str | None) -> None:
        while True:
            self._relist[scope].clear()
            try:
                await self._list(scope)
            except (Rejected, Unavailable) as error:
                hint = " Is the CRD installed?" if isinstance(error, Rejected) and error.code == 404 else ""
                log.warning("cannot list the jobs and pods of %s: %s.%s", scope or "the cluster", error, hint)
                self._relist[scope].set()
            await asyncio.sleep(RELIST_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RELIST_SECONDS):
                    await self._relist[scope].wait()

    async def _list(self, scope: str | None) -> None:
        """Whatever a listing lacks, and was last changed before it, has been deleted."""
        long_gone = [key for key, cache in self._caches.items() if cache.deleted or cache.job is None]
        pods: set[str] = set()
        jobs: set[Key] = set()
        rest = RELIST_REST if scope in self._listed else 0
        async for page in self._client.pages(PODS.path(scope), rest, labelSelector=JOB_LABEL):
            pods_version = version_of(page)
            for pod in page["items"]:
                pods.add(pod["metadata"]["uid"])
                self.see_pod(pod)
        async for page in self._client.pages(JOBS.path(scope), rest):
            jobs_version = version_of(page)
            jobs.update(self.see_job(job) for job in page["items"])

        self._listed.add(scope)
        for key, cache in list(self._caches.items()):
            if scope in (None, key[0]):
                for worker, cached in list(cache.pods.items()):
                    if cached.uid not in pods and cached.version <= pods_version:
                        cache.forget_pod(worker)
                if key not in jobs and cache.job is not None and version_of(cache.job) <= jobs_version:
                    cache.forget_job()
                self._ensure_loop(key)
        # Kept until now, so that a late event could not bring a deleted job back.
        for key in long_gone:
            if scope in (None, key[0]) and key not in jobs and key not in self._loops and not self._caches[key].pods:
                self._pools.release(self._caches.pop(key))
        self._ready.set()
