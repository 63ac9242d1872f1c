"""Ending the pods of a deleted job sooner than their grace period would."""

import asyncio
import contextlib

from virtualflow_operator.kube.client import PODS, Client, Rejected, Unavailable
from virtualflow_operator.kube.jobs.cache import JobCache

GRACE_SECONDS = 30


class Orphans:
    """Shortens the grace period of pods whose job is gone, unless the job's template has set that period.

    The default is long so that a worker can hand over its state. A script that runs under `sh -c` gets no SIGTERM, and
    its pod would sit the whole period out.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._hurrying: dict[str, asyncio.Task[None]] = {}

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return list(self._hurrying.values())

    def hurry_if_orphaned(self, cache: JobCache, worker: int) -> None:
        pod, job = cache.pods.get(worker), cache.job
        if not (cache.deleted and job and pod) or (pod.grace_seconds or 0) <= GRACE_SECONDS:
            return
        if pod.uid in self._hurrying or "terminationGracePeriodSeconds" in job["spec"]["template"]["spec"]:
            return

        async def hurry() -> None:
            path = PODS.path(job["metadata"]["namespace"], f"{job['metadata']['name']}-{worker}")
            options = {"gracePeriodSeconds": GRACE_SECONDS, "preconditions": {"uid": pod.uid}}
            with contextlib.suppress(Rejected, Unavailable):
                await self._client.request("DELETE", path, options)
            del self._hurrying[pod.uid]

        self._hurrying[pod.uid] = asyncio.create_task(hurry())
