"""What the operator knows of one job and its pods.

Watches, listings and the answers to our own writes all update it, in any order. The highest resource version wins, and
what was once deleted stays so, since UIDs and worker ids are never reused.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from virtualflow_api.job import Job
from virtualflow_api.pool import POOL_LABEL
from virtualflow_operator.kube.claims import DeviceClaim, claims_of
from virtualflow_operator.kube.client import Object
from virtualflow_operator.kube.pods.kueue import blocks_its_seat
from virtualflow_operator.kube.pods.requests import Amounts, pod_requests
from virtualflow_operator.kube.pods.status import read_rejection, read_worker
from virtualflow_operator.reconcile.view import Obstacle, Worker

STALLED = "Stalled"


def version_of(resource: Object) -> int:
    return int(resource["metadata"]["resourceVersion"])


@dataclass(frozen=True)
class CachedPod:
    """The parts of a worker's pod that the operator needs."""

    uid: str
    version: int
    grace_seconds: int | None
    """The grace period of its deletion, or None if it is not being deleted."""
    node: str | None
    worker: Worker
    requests: Amounts
    """The resources that it holds. They are recorded only while it is in a pool and has not ended."""
    selector: dict[str, str]
    """Its node selector, which is recorded only while it is in a pool and has not ended."""
    gone_by: datetime | None
    """The time by which its deletion should be complete."""
    starting: Object | None
    """The pod itself, while a kubelet is trying to start it. Such a pod reads differently as time passes."""
    rejected: bool
    claims: tuple[DeviceClaim, ...]
    """The devices that it holds in addition to `requests`."""
    blocks_its_seat: bool

    @property
    def holds(self) -> bool:
        return bool(self.requests or self.claims)


class JobCache:
    """One job's object and its workers' pods. It calls `wake` and `tell_pool` when they change."""

    def __init__(self) -> None:
        self.job: Object | None = None
        """The job's object, or None until that has been seen. Its pods may be seen first."""
        self.deleted = False
        self.pods: dict[int, CachedPod] = {}
        self.rejection: Obstacle | None = None
        """Why a kubelet last turned away one of the pods. The next attempt to create a pod reports and clears it."""
        self.rejected_on: dict[str, float] = {}
        """The time at which each node last turned a pod away, or had a running pod removed by force."""
        self.job_changed = asyncio.Event()
        self.wake: Callable[[], None] = lambda: None
        self.pool: str | None = None
        self.tell_pool: Callable[[], None] = lambda: None
        self._deleted_pods: set[int] = set()
        self._parsed: Job | None = None

    def report_changes_to(self, pool: Callable[[], None]) -> None:
        """Has this function of the job's pool called whenever the job or its pods change."""
        self.tell_pool = pool

    def parsed(self) -> Job:
        """Returns the job, which must have been seen, as a model. Raises `ValidationError` if it is not valid."""
        if self._parsed is None:
            self._parsed = job = Job.model_validate(self.job)
            job.status.conditions = [c for c in job.status.conditions if c.type != STALLED]  # `StoredJob` owns it.
        return self._parsed

    def see_job(self, job: Object) -> None:
        if "deletionTimestamp" in job["metadata"]:
            self.forget_job()
        elif self.job is None or version_of(job) > version_of(self.job):
            metadata = {key: value for key, value in job["metadata"].items() if key != "managedFields"}
            self.job, self._parsed = job | {"metadata": metadata}, None
            self.pool = job["spec"].get("pool")
            self.job_changed.set()
            self.wake()
            self.tell_pool()

    def forget_job(self) -> None:
        self.deleted = True
        self.job_changed.set()
        self.wake()
        self.tell_pool()

    def see_pod(self, worker: int, pod: Object) -> None:
        known, metadata = self.pods.get(worker), pod["metadata"]
        if worker in self._deleted_pods or (known and known.version > version_of(pod)):
            return
        if known and known.version == version_of(pod) and not known.starting:
            return
        seen, rejection = read_worker(worker, pod, datetime.now(UTC)), read_rejection(pod)
        if self.job is None:
            self.pool = self.pool or metadata["labels"].get(POOL_LABEL)
        holds = self.pool and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        self.pods[worker] = CachedPod(
            metadata["uid"],
            version_of(pod),
            metadata.get("deletionGracePeriodSeconds"),
            pod["spec"].get("nodeName"),
            seen,
            pod_requests(pod["spec"]) if holds else {},
            pod["spec"].get("nodeSelector", {}) if holds else {},
            datetime.fromisoformat(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None,
            pod if "startTime" in pod.get("status", {}) and not (seen.address or seen.exit) else None,
            rejection is not None,
            claims_of(metadata["namespace"], pod) if holds else (),
            blocks_its_seat(pod, seen),
        )
        self.tell_pool()
        if not (known and known.rejected) and rejection:
            self.rejection, self.rejected_on[pod["spec"].get("nodeName", "")] = rejection, time.monotonic()
        if known is None or known.worker != seen:
            self.wake()

    def reread_starting_pods(self) -> None:
        """Reads starting pods again, because no event says that a pod has been starting for too long."""
        for worker, cached in list(self.pods.items()):
            if cached.starting:
                self.see_pod(worker, cached.starting)

    def forget_pod(self, worker: int) -> None:
        self._deleted_pods.add(worker)
        if self.pods.pop(worker, None):
            self.wake()
            self.tell_pool()
