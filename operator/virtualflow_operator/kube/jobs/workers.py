"""The pods of one job's workers: listing, creating, marking and removing them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable

from virtualflow_api.job import Job, trainer_container
from virtualflow_api.status import OUTPUT_BYTES, OUTPUT_LINES
from virtualflow_operator.control.backend import Refused
from virtualflow_operator.kube.claims import claims_a_gpu
from virtualflow_operator.kube.client import PODS, Client, Object, Rejected, Unavailable
from virtualflow_operator.kube.jobs.cache import CachedPod, JobCache
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.jobs.isolation import isolate, secret_name
from virtualflow_operator.kube.nodes.draining import DrainingNodes
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pods import kueue
from virtualflow_operator.kube.pods.refusals import malformed_template, refusal
from virtualflow_operator.kube.pods.worker import READINESS_GATE, build_pod
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.view import Obstacle, Placement, Worker

log = logging.getLogger(__name__)

GRACE_SECONDS = 1
SHUNNED_SECONDS = 600
"""After a node has turned a pod away, new pods prefer other nodes for this long."""
OUTPUT_SECONDS = 2

PoolNodes = Callable[[str], dict[str, str]]
"""A function from a type of GPU to the node selector for that type in the job's pool."""


class WorkerPods:
    """Acts on one job's pods. It reads them from the cache, which must hold a full listing of them."""

    def __init__(
        self,
        client: Client,
        cache: JobCache,
        events: Events,
        key: str,
        settings: OperatorSettings,
        pool_nodes: PoolNodes | None,
        draining: DrainingNodes | None,
    ) -> None:
        assert cache.job is not None
        self._client = client
        self._cache = cache
        self._events = events
        self._key = key
        self._settings = settings
        self._pool_nodes = pool_nodes
        self._draining = draining
        self._namespace, self._uid = cache.job["metadata"]["namespace"], cache.job["metadata"]["uid"]
        self._isolated = False
        self._maybe_created: set[int] = set()

    async def list_workers(self, job: Job) -> list[Worker]:
        for worker in sorted(self._maybe_created):
            await self._look_up_pod(job, worker)
            self._maybe_created.remove(worker)
        # The Secret and the policy are written once for each batch of new workers, so that a deleted one comes back.
        self._isolated = False
        pods = [self._cache.pods[worker] for worker in sorted(self._cache.pods)]
        if not self._draining or job.spec.template["spec"].get("nodeName"):
            return [pod.worker for pod in pods]
        return [dataclasses.replace(pod.worker, draining=pod.node in self._draining.names) for pod in pods]

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        if rejection := self._cache.rejection:
            # A rejection is no crash and causes no backoff. Without this refusal, pods would be made in a tight loop.
            self._cache.rejection = None
            raise Refused(rejection)
        pool_nodes = self._pool_nodes(placement.type) if self._pool_nodes else None
        with malformed_template():
            secret = secret_name(job, self._key)
            pod = build_pod(
                job,
                worker,
                secret,
                self._shunned_nodes() | job.status.suspect_nodes,
                pool_nodes,
                placement.group,
                gang=placement.gang,
                encrypted=bool(self._settings.encrypts(job)),
                readiness_gate=self._settings.disruption_budgets,
                claims_gpu=await claims_a_gpu(self._client, self._namespace, job.spec.template_for(placement.group)),
            )
        if not self._isolated:
            await isolate(self._client, job, self._key, self._settings, self._events)
            self._isolated = True
        try:
            created = await self._client.request("POST", PODS.path(self._namespace), pod, fieldValidation="Strict")
        except Unavailable:
            self._maybe_created.add(worker)
            raise
        except Rejected as error:
            if error.reason != "AlreadyExists":
                raise refusal(error) from None
            if not await self._look_up_pod(job, worker):
                message = f"A pod named {job.worker_name(worker)} exists, and is not this job's. Trying another name."
                raise Refused(Obstacle("NameTaken", message)) from None
        else:
            self._cache.see_pod(worker, created)

    async def remove_worker(self, job: Job, worker: int) -> None:
        pod = self._cache.pods.get(worker)
        if pod and pod.blocks_its_seat:
            return await self._free_seat(job, worker, pod)
        if pod is None or (pod.grace_seconds is not None and pod.grace_seconds <= GRACE_SECONDS):
            return
        options = {"gracePeriodSeconds": GRACE_SECONDS, "preconditions": {"uid": pod.uid}}
        if deleted := await self._client.delete(PODS.path(self._namespace, job.worker_name(worker)), options):
            self._cache.see_pod(worker, deleted)
        else:
            self._cache.forget_pod(worker)

    async def mark_ready(self, job: Job, worker: int, ready: bool) -> None:
        patch = {"status": {"conditions": [{"type": READINESS_GATE, "status": str(ready)}]}}
        await self._patch_pod(job, worker, patch, "/status")

    async def read_output(self, job: Job, worker: int) -> str:
        path = f"{PODS.path(self._namespace, job.worker_name(worker))}/log"
        container = trainer_container(job.spec.template)["name"]
        query = {"container": container, "tailLines": str(OUTPUT_LINES), "limitBytes": "4000000"}
        try:
            async with asyncio.timeout(OUTPUT_SECONDS):
                data = await self._client.request_bytes("GET", path, None, **query)
        except (Rejected, Unavailable, TimeoutError) as error:
            log.info("the output of %s cannot be read: %r", job.worker_name(worker), error)
            pod = self._cache.pods.get(worker)
            data = pod.worker.exit.message.encode() if pod and pod.worker.exit else b""
        return data[-OUTPUT_BYTES:].decode(errors="replace")

    async def _free_seat(self, job: Job, worker: int, pod: CachedPod) -> None:
        """Removes a gang's pod without waiting for its node. If its process runs on, the membership shuts it out."""
        if pod.node and pod.worker.address and not pod.worker.exit:
            self._cache.rejected_on[pod.node] = time.monotonic()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
        if await self._client.delete(PODS.path(self._namespace, job.worker_name(worker)), options):
            await self._patch_pod(job, worker, {"metadata": {"$deleteFromPrimitiveList/finalizers": [kueue.FINALIZER]}})
        else:
            self._cache.forget_pod(worker)

    async def _patch_pod(self, job: Job, worker: int, patch: Object, subresource: str = "") -> None:
        path = PODS.path(self._namespace, job.worker_name(worker)) + subresource
        try:
            pod = await self._client.request("PATCH", path, patch, "application/strategic-merge-patch+json")
        except Rejected as error:
            if error.code != 404:
                raise
        else:
            self._cache.see_pod(worker, pod)

    def _shunned_nodes(self) -> set[str]:
        """Returns the nodes that a new pod should avoid.

        The scheduler would not: it trusts a dead node for a minute, and does not learn why a kubelet rejects a pod.
        """
        pods, since = self._cache.pods.values(), time.monotonic() - SHUNNED_SECONDS
        silent = {p.node for p in pods if p.grace_seconds == GRACE_SECONDS and p.worker.address and not p.worker.exit}
        draining = {pod.node for pod in pods} & self._draining.names if self._draining else set()
        rejecting = {node for node, moment in self._cache.rejected_on.items() if moment > since}
        return {node for node in silent | draining | rejecting if node}

    async def _look_up_pod(self, job: Job, worker: int) -> bool:
        """Asks the API server for a worker's pod, caches it, and returns whether it exists and is this job's."""
        pod = await self._client.find(PODS.path(self._namespace, job.worker_name(worker)))
        if pod is None or worker_of(pod) != (self._uid, worker):
            return False
        self._cache.see_pod(worker, pod)
        return True
