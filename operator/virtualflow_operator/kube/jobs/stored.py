"""A job's object in the API server: reading it, writing its status, and deleting it."""

from datetime import UTC, datetime

from pydantic import ValidationError

from virtualflow_api.job import Job
from virtualflow_api.status import Condition, JobStatus
from virtualflow_operator.control.backend import Conflict
from virtualflow_operator.kube.client import JOBS, Client, Object, Rejected
from virtualflow_operator.kube.jobs.cache import STALLED, JobCache
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE
from virtualflow_operator.reconcile.decision import Event


class StaleDefinition(Exception):
    """The installed CRD is too old to store a part of the status that the operator depends on."""


class StoredJob:
    """One job's object. It is read from the cache, unless a write of unknown outcome may have made that stale."""

    def __init__(self, client: Client, cache: JobCache, events: Events) -> None:
        assert cache.job is not None
        self._client = client
        self._cache = cache
        self._events = events
        metadata = cache.job["metadata"]
        self._uid, self._path = metadata["uid"], JOBS.path(metadata["namespace"], metadata["name"])
        self._outdated = False
        self._told_stale = False

    async def read(self) -> Job | None:
        """Returns None once the job is deleted. If it is not valid, this reports that and waits for an edit."""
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

    async def write_status(self, job: Job, status: JobStatus) -> None:
        sent = status.to_dict()
        stored = await self._patch_status(job.metadata.resource_version, sent)
        if (kept := JobStatus.model_validate(stored["status"])) == (status := JobStatus.model_validate(sent)):
            return
        message = "The API server dropped a part of the status. Apply this release's CRDs, which Helm does not upgrade."
        if (kept.membership, kept.ledger) != (status.membership, status.ledger):
            raise StaleDefinition(message)
        if not self._told_stale:  # What is missing only informs, so the job is served all the same.
            self._told_stale = True
            await self._events.post(Event("OldDefinition", message, warning=True))

    async def delete(self, job: Job) -> None:
        # The version guards against a time to live that was raised a moment ago.
        preconditions = {"uid": self._uid, "resourceVersion": job.metadata.resource_version}
        self._outdated = True
        await self._client.delete(self._path, {"propagationPolicy": "Background", "preconditions": preconditions})

    async def report_stall(self, reason: str, message: str) -> None:
        """Tells the job's owner why the operator cannot act on it. Repeating a report costs nothing."""
        message = message[:MAX_MESSAGE]
        if any(c["type"] == STALLED and c.get("message") == message for c in self._conditions()):
            return
        now = datetime.now(UTC).replace(microsecond=0)
        stall = Condition(type=STALLED, status="True", reason=reason, message=message, last_transition_time=now)
        await self._set_stall([stall.to_dict()])
        await self._events.post(Event(reason, message, warning=True))

    async def clear_stall(self) -> None:
        if any(condition["type"] == STALLED for condition in self._conditions()):
            await self._set_stall([])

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
