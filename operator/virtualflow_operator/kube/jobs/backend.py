"""One job's surroundings in a Kubernetes cluster."""

import asyncio
import dataclasses
import logging
import time
from datetime import UTC, datetime

from pydantic import ValidationError

from virtualflow_api.history import Entry
from virtualflow_api.job import GROUP, KIND, VERSION, Job, trainer_container
from virtualflow_api.status import Condition, JobStatus
from virtualflow_operator.control.backend import Conflict, Refused
from virtualflow_operator.kube.claims import claims_a_gpu
from virtualflow_operator.kube.client import (
    DISRUPTION_BUDGETS,
    EVENTS,
    JOBS,
    NETWORK_POLICIES,
    PODS,
    SECRETS,
    Client,
    Object,
    Rejected,
    Resource,
    Unavailable,
)
from virtualflow_operator.kube.jobs.cache import STALLED, CachedPod, JobCache
from virtualflow_operator.kube.jobs.isolation import build_network_policy, build_secret, network_trust, secret_name
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.kube.nodes.draining import READINESS_GATE, DrainingNodes, build_budget
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pods import kueue
from virtualflow_operator.kube.pods.keeper import start_keeper
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE, malformed_template, over_quota, refusal
from virtualflow_operator.kube.pods.worker import build_pod
from virtualflow_operator.kube.pools.state import Allocation
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import Keeper, NetworkTrust, Obstacle, Placement, Worker

log = logging.getLogger(__name__)

GRACE_SECONDS = 1
SHUNNED_SECONDS = 600
"""For how long new pods prefer other nodes to one that turned a pod away."""
OUTPUT_SECONDS = 2
OUTPUT_BYTES = 6000


class StaleDefinition(Exception):
    pass


class KubeBackend:
    """Reads come from the cache, which must hold a full listing of the job's pods, so an idle job costs no request."""

    def __init__(
        self,
        client: Client,
        cache: JobCache,
        key: str,
        settings: OperatorSettings,
        allocation: Allocation | None,
        draining: DrainingNodes | None,
    ) -> None:
        assert cache.job is not None
        self._client = client
        self._cache = cache
        self._allocation = allocation
        self._key = key
        self._settings = settings
        self._draining = draining
        self._namespace, self._name, self._uid = (cache.job["metadata"][key] for key in ("namespace", "name", "uid"))
        self._path = JOBS.path(self._namespace, self._name)
        self._outdated = False
        self._isolated = False
        self._told_stale = False
        self._has_set_budget = False
        self._maybe_created: set[int] = set()

    async def read_job(self) -> Job | None:
        while True:
            if self._outdated:
                self._see_job(await self._client.find(self._path))
                self._outdated = False
            self._cache.job_changed.clear()
            if self._cache.deleted:
                return None
            try:
                return self._cache.parsed()
            except ValidationError as error:
                faults = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
                await self.report_stall("Unreadable", f"Mend the job, or install this release's CRD. {faults}")
            await self._cache.job_changed.wait()

    async def list_workers(self, job: Job) -> list[Worker]:
        for worker in sorted(self._maybe_created):
            await self._look_up_pod(job, worker)
            self._maybe_created.remove(worker)
        self._isolated = False  # Once for each batch of new workers, so that a deleted Secret or policy comes back.
        pods = [self._cache.pods[worker] for worker in sorted(self._cache.pods)]
        if not self._draining or job.spec.template["spec"].get("nodeName"):
            return [pod.worker for pod in pods]
        return [dataclasses.replace(pod.worker, draining=pod.node in self._draining.names) for pod in pods]

    def network(self, job: Job) -> NetworkTrust:
        return network_trust(job, self._settings)

    async def start_keeper(self, job: Job) -> Keeper:
        return await start_keeper(self._client, job, secret_name(job, self._key))

    async def write_status(self, job: Job, status: JobStatus) -> None:
        # First, so that a failure leads here again. An earlier operator may have run with budgets turned off.
        if (guarded := status.ledger.guarded) != job.status.ledger.guarded or (guarded and not self._has_set_budget):
            await self._set_budget(job, guarded)
            self._has_set_budget = True
        sent = status.to_dict()
        stored = await self._patch_status(job.metadata.resource_version, sent)
        if (kept := JobStatus.model_validate(stored["status"])) == (status := JobStatus.model_validate(sent)):
            return
        message = "The API server dropped a part of the status. Apply this release's CRDs, which Helm does not upgrade."
        if (kept.membership, kept.ledger) != (status.membership, status.ledger):
            raise StaleDefinition(message)
        if not self._told_stale:  # What is missing only informs, so the job is served all the same.
            self._told_stale = True
            await self._post(Event("OldDefinition", message, warning=True))

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        if rejection := self._cache.rejection:
            # It was no crash, so without this refusal, pods would be made and turned away as fast as can be.
            self._cache.rejection = None
            raise Refused(rejection)
        pool_nodes = self._allocation.pool.node_selector(placement.type) if self._allocation else None
        with malformed_template():
            secret = secret_name(job, self._key)
            pod = build_pod(
                job,
                worker,
                secret,
                self._shunned_nodes().union(job.status.dispute.nodes.values() if job.status.dispute else ()),
                pool_nodes,
                placement.group,
                gang=placement.gang,
                encrypted=bool(self._settings.encrypts(job)),
                readiness_gate=self._settings.disruption_budgets,
                claims_gpu=await claims_a_gpu(self._client, self._namespace, job.spec.template_for(placement.group)),
            )
        if not self._isolated:
            await self._isolate(job)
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
        if deleted := await self._delete(PODS.path(self._namespace, job.worker_name(worker)), options):
            self._cache.see_pod(worker, deleted)
        else:
            self._cache.forget_pod(worker)

    async def mark_ready(self, job: Job, worker: int, ready: bool) -> None:
        patch = {"status": {"conditions": [{"type": READINESS_GATE, "status": str(ready)}]}}
        await self._patch_pod(job, worker, patch, "/status")

    async def read_output(self, job: Job, worker: int) -> str:
        path = f"{PODS.path(self._namespace, job.worker_name(worker))}/log"
        query = {"container": trainer_container(job.spec.template)["name"], "tailLines": "100", "limitBytes": "4000000"}
        try:
            async with asyncio.timeout(OUTPUT_SECONDS):
                data = await self._client.request_bytes("GET", path, None, **query)
        except (Rejected, Unavailable, TimeoutError) as error:
            log.info("the output of %s cannot be read: %r", job.worker_name(worker), error)
            pod = self._cache.pods.get(worker)
            data = pod.worker.exit.message.encode() if pod and pod.worker.exit else b""
        return data[-OUTPUT_BYTES:].decode(errors="replace")

    async def emit(self, job: Job, event: Event) -> None:
        await self._post(event)

    def record(self, entries: list[Entry]) -> None:
        series.count(entries)

    async def delete_job(self, job: Job) -> None:
        # The version guards against a time to live that was raised a moment ago.
        preconditions = {"uid": self._uid, "resourceVersion": job.metadata.resource_version}
        self._outdated = True
        await self._delete(self._path, {"propagationPolicy": "Background", "preconditions": preconditions})

    async def report_stall(self, reason: str, message: str) -> None:
        """Tells the job's owner why the operator cannot act on it. Repeating a report costs nothing."""
        message = message[:MAX_MESSAGE]
        if any(c["type"] == STALLED and c.get("message") == message for c in self._conditions()):
            return
        now = datetime.now(UTC).replace(microsecond=0)
        stall = Condition(type=STALLED, status="True", reason=reason, message=message, last_transition_time=now)
        await self._set_stall([stall.to_dict()])
        await self._post(Event(reason, message, warning=True))

    async def clear_stall(self) -> None:
        if any(condition["type"] == STALLED for condition in self._conditions()):
            await self._set_stall([])

    async def _free_seat(self, job: Job, worker: int, pod: CachedPod) -> None:
        """Removes a pod of a gang at once, without a word from its node. The membership shuts out what may run on."""
        if pod.node and pod.worker.address and not pod.worker.exit:
            self._cache.rejected_on[pod.node] = time.monotonic()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
        if await self._delete(PODS.path(self._namespace, job.worker_name(worker)), options):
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
        """The scheduler trusts a dead node for a minute, and knows nothing of what a kubelet holds against a pod."""
        pods, since = self._cache.pods.values(), time.monotonic() - SHUNNED_SECONDS
        silent = {p.node for p in pods if p.grace_seconds == GRACE_SECONDS and p.worker.address and not p.worker.exit}
        draining = {pod.node for pod in pods} & self._draining.names if self._draining else set()
        rejecting = {node for node, moment in self._cache.rejected_on.items() if moment > since}
        return {node for node in silent | draining | rejecting if node}

    def _stored(self) -> Object:
        assert self._cache.job is not None
        return self._cache.job

    def _conditions(self) -> list[Object]:
        return self._stored().get("status", {}).get("conditions", [])

    def _see_job(self, job: Object | None) -> None:
        if job is None or job["metadata"]["uid"] != self._uid:
            self._cache.forget_job()
        else:
            self._cache.see_job(job)

    async def _set_stall(self, stall: list[Object]) -> None:
        stored, conditions = self._stored(), [c for c in self._conditions() if c["type"] != STALLED] + stall
        status = stored.get("status", {}) | {"conditions": conditions}
        await self._patch_status(stored["metadata"]["resourceVersion"], status)

    async def _patch_status(self, version: str, status: Object) -> Object:
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]
        self._outdated = True  # Until the answer is in, nobody knows what is stored.
        try:
            stored = await self._client.request("PATCH", f"{self._path}/status", patch, "application/json-patch+json")
        except Rejected as error:
            if error.code in (404, 409):
                raise Conflict from None
            raise
        self._outdated = False
        self._see_job(stored)
        return stored

    async def _isolate(self, job: Job) -> None:
        try:
            await self._client.request("POST", SECRETS.path(self._namespace), build_secret(job, self._key))
        except Rejected as error:
            # A quota is checked before existence, so a full one refuses even the Secret that running workers use.
            in_use = over_quota(error) and job.status.membership.number > 0
            if error.reason != "AlreadyExists" and not in_use:
                raise refusal(error) from None
        if operator_namespace := self._settings.network_policy_from:
            with malformed_template():
                policy = build_network_policy(job, operator_namespace, self._settings.open_declared_ports)
            try:
                await self._apply(NETWORK_POLICIES, policy)
            except Rejected as error:
                raise refusal(error) from None
        if self._namespace == self._settings.own_namespace and not job.status.ledger.next_worker:
            message = (
                "The job runs in the operator's own namespace, where any pod can mount the operator's key and use its "
                "rights. Install the chart in a namespace of its own, such as virtualflow-system."
            )
            await self._post(Event("SharedNamespace", message, warning=True))

    async def _set_budget(self, job: Job, guarded: bool) -> None:
        try:
            if self._settings.disruption_budgets:
                await self._apply(DISRUPTION_BUDGETS, build_budget(job, guarded))
        except Rejected as error:
            message = f"The job's PodDisruptionBudget is not up to date: {error}"[:MAX_MESSAGE]
            await self._post(Event("NoDisruptionBudget", message, warning=True))

    async def _apply(self, kind: Resource, resource: Object) -> None:
        path = kind.path(self._namespace, resource["metadata"]["name"])
        await self._client.request(
            "PATCH", path, resource, "application/apply-patch+yaml", fieldManager="virtualflow", force="true"
        )

    async def _look_up_pod(self, job: Job, worker: int) -> bool:
        pod = await self._client.find(PODS.path(self._namespace, job.worker_name(worker)))
        if pod is None or worker_of(pod) != (self._uid, worker):
            return False
        self._cache.see_pod(worker, pod)
        return True

    async def _delete(self, path: str, options: Object) -> Object | None:
        """Returns None if there is no such object, or it does not meet the preconditions."""
        try:
            return await self._client.request("DELETE", path, options)
        except Rejected as error:
            if error.code not in (404, 409):
                raise
            return None

    async def _post(self, event: Event) -> None:
        log.log(logging.WARNING if event.warning else logging.INFO, "%s: %r", event.reason, event.message)
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        names = {"name": self._name, "namespace": self._namespace, "uid": self._uid}
        body = {
            "metadata": {"generateName": f"{self._name}-"},
            "involvedObject": {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, **names},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "virtualflow"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._client.request("POST", EVENTS.path(self._namespace), body)
        except (Rejected, Unavailable) as error:
            log.warning("the event was not recorded: %s", error)  # No event is worth holding up the job for.
