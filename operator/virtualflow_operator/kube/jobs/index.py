"""All jobs that the operator serves, each with its pods, as events and listings tell of them."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from pydantic import ValidationError

from virtualflow_api.job import JOB_LABEL, Job
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.client import JOBS, PODS, Object
from virtualflow_operator.kube.jobs.cache import JobCache, version_of
from virtualflow_operator.kube.ownership import worker_of

Key = tuple[str, str]
"""A job's namespace and UID. With the namespace, no pod can pass for a worker of another namespace's job."""
Scope = str | None
"""A namespace that the operator serves, or None for all of them."""


class JobIndex:
    """Keeps a `JobCache` for each job, from `start` until its tasks are cancelled.

    It calls `saw_job` and `saw_pod` after it has updated a job's cache, and `listed` after each listing of a scope's
    jobs or pods.
    """

    def __init__(
        self,
        collections: Caches,
        namespaces: list[str],
        saw_job: Callable[[Key], None],
        saw_pod: Callable[[Key, int], None],
        listed: Callable[[Scope], None],
    ) -> None:
        self.caches: defaultdict[Key, JobCache] = defaultdict(JobCache)
        self.scopes: set[Scope] = {*namespaces} or {None}
        self._collections = collections
        self._saw_job, self._saw_pod, self._listed = saw_job, saw_pod, listed
        self._all_jobs: dict[Scope, Cache[Key]] = {}
        self._all_pods: dict[Scope, Cache[Key]] = {}
        self._jobs_listed: set[Scope] = set()
        self._pods_listed: set[Scope] = set()

    def start(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that follow the jobs and the pods."""
        for scope in self.scopes:
            self._all_jobs[scope] = Cache(
                self._collections,
                JOBS,
                self._see_job,
                namespace=scope,
                deleted=self._forget_job,
                listed=partial(self._after_listing_jobs, scope),
            )
            self._all_pods[scope] = Cache(
                self._collections,
                PODS,
                self._see_pod,
                namespace=scope,
                deleted=self._forget_pod,
                listed=partial(self._after_listing_pods, scope),
                labelSelector=JOB_LABEL,
            )
        return [cache.task for cache in (*self._all_jobs.values(), *self._all_pods.values())]

    def jobs(self) -> list[Job]:
        """Returns the valid jobs, one for each name, since a new job may be seen before its namesake's deletion."""
        jobs = {}
        for cache in self.caches.values():
            with contextlib.suppress(ValidationError):
                if cache.job and not cache.deleted:
                    job = cache.parsed()
                    jobs[job.metadata.namespace, job.metadata.name] = job
        return list(jobs.values())

    def scope_of(self, key: Key) -> Scope:
        return None if None in self.scopes else key[0]

    def caches_in(self, scope: Scope) -> list[tuple[Key, JobCache]]:
        return [(key, cache) for key, cache in self.caches.items() if self.scope_of(key) == scope]

    def is_listed(self, scope: Scope) -> bool:
        return scope in self._jobs_listed and scope in self._pods_listed

    def is_watched(self, key: Key) -> bool:
        """Returns whether the job exists, as far as events and listings have told."""
        return key[1] in (self._all_jobs[self.scope_of(key)].items or {})

    def _see_job(self, job: Object) -> Key:
        key = job["metadata"]["namespace"], job["metadata"]["uid"]
        self.caches[key].see_job(job)
        self._saw_job(key)
        return key

    def _forget_job(self, job: Object) -> None:
        self.caches[job["metadata"]["namespace"], job["metadata"]["uid"]].forget_job()

    def _see_pod(self, pod: Object) -> Key | None:
        if not (found := worker_of(pod)):
            return None
        if JOB_LABEL not in pod["metadata"]["labels"]:  # A watch with our selector would report it as deleted.
            self._forget_pod(pod)
            return None
        key = pod["metadata"]["namespace"], found[0]
        self.caches[key].see_pod(found[1], pod)
        self._saw_pod(key, found[1])
        return key

    def _forget_pod(self, pod: Object) -> None:
        if found := worker_of(pod):
            self.caches[pod["metadata"]["namespace"], found[0]].forget_pod(found[1])

    def _after_listing_jobs(self, scope: Scope, version: int) -> None:
        """What a listing lacks has been deleted, unless the answer to one of our own requests is newer than it."""
        for key, cache in self.caches_in(scope):
            if cache.job and not self.is_watched(key) and version_of(cache.job) <= version:
                cache.forget_job()
        self._jobs_listed.add(scope)
        self._listed(scope)

    def _after_listing_pods(self, scope: Scope, version: int) -> None:
        listed = self._all_pods[scope].items or {}
        for _, cache in self.caches_in(scope):
            for worker, cached in list(cache.pods.items()):
                if cached.uid not in listed and cached.version <= version:
                    cache.forget_pod(worker)
        self._pods_listed.add(scope)
        self._listed(scope)
