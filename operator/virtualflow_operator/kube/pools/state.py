"""The running state of one pool, which counts what its jobs hold and hands each job's loop a share.

Two rules keep it within its capacity at every moment. A grant is raised only once the lowered ones that pay for it are
stored. And a pod is created only while the pods that exist, or may, leave room for it. The first rests on the jobs'
statuses and the second on their pods, so a restart loses nothing.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import ValidationError

from virtualflow_api.job import Job
from virtualflow_api.pool import Pool, PoolSpec, PoolStatus
from virtualflow_api.status import Grant
from virtualflow_operator.kube.claims import DeviceClaim, DeviceTracker, claims_of
from virtualflow_operator.kube.jobs.cache import CachedPod, JobCache
from virtualflow_operator.kube.pods.requests import pod_requests
from virtualflow_operator.reconcile.view import Share
from virtualflow_operator.scheduling.capacity import Capacity, Damper, NodeUse
from virtualflow_operator.scheduling.grants import Applicant, share_out, without_pool

OVERDUE = timedelta(seconds=30)
"""A pod that is still there this long after it should be gone is on a lost node, and counts no more."""
SETTLE = 3
"""Units that nodes gain count after this many times the pool's growSeconds."""


@dataclass
class Allocation:
    """What one job is granted of its pool, and what it holds."""

    pool: "PoolState"
    cache: JobCache
    planned: Grant | None = None
    """The policy's last answer."""
    offered: Grant | None = None
    """The grant that the job may act on. It becomes `planned` as soon as that is within the capacity."""
    taken: int = 0
    """The number of workers that the job's loop was last told of, which it may be storing now."""
    units: int = 0
    """The units of the pool's resource that each of the job's workers takes."""
    held: int = 0
    """The units that the job's pods hold, including those that are reserved."""
    reserved: int = 0
    """Units for pods that the job's loop may be creating."""
    room: int | None = None
    """The number of new pods that would fit, as the job's loop was last told."""

    def share(self, job: Job) -> Share:
        """Returns the job's share, and ends its reservation. Every reserved pod must be seen or known not to exist."""
        self.reserved = 0
        self.pool.recount(self)
        grant = self.offered or job.status.grant
        if self.taken != (taken := grant.workers if grant else 0):
            self.taken, self.pool.stale = taken, True
        self.room = self.pool.room(job)
        return Share(grant, self.room, self.pool.type_label, self.pool.types_of(self))

    def reserve(self, job: Job, workers: int) -> None:
        self.reserved = workers * self.pool.units_of(job)
        self.pool.recount(self)

    def leave(self) -> None:
        """Ends the reservation of a job that is gone. Its remaining pods count until they are gone too."""
        self.reserved = 0
        self.pool.recount(self)

    @property
    def job(self) -> Job | None:
        """The job, or None if it wants no grant or cannot be read."""
        with contextlib.suppress(ValidationError):
            if self.cache.job and not self.cache.deleted and not (job := self.cache.parsed()).status.finished:
                return job
        return None


class PoolState:
    """One pool's allocations and capacity. It exists for as long as a job, a pod or a VirtualFlowPool has its name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.allocations: dict[JobCache, Allocation] = {}
        self.spec: PoolSpec | None = None
        self.devices: DeviceTracker | None = None
        self.stale = True
        """Whether something has changed since the last plan."""
        self.review: float | None = None
        """The timestamp at which to plan again in any case."""
        self._capacity: int | None = 0
        """The pool's units, or None if there is no such pool. Then only the jobs' last grants limit them."""
        self._nodes: dict[str, NodeUse] | None = None
        self._damper = Damper()
        self._types: dict[str, int] = {}
        self._used = 0
        self._now: datetime | None = None

    def room(self, job: Job) -> int | None:
        if self._capacity is None:
            return None
        return max(0, self._capacity - self._used) // max(1, self.units_of(job))

    def units_of(self, job: Job) -> int:
        """Returns the units that the job's largest kind of worker takes."""
        try:
            templates = [job.spec.template_for(group.name) for group in job.spec.worker_groups or []]
            return max(
                self._units(pod_requests(template["spec"]), claims_of(job.metadata.namespace, template))
                for template in templates or [job.spec.template]
            )
        except (TypeError, AttributeError, ValueError, OverflowError):
            return 1  # The template is malformed. Making a pod of it will say how.

    @property
    def type_label(self) -> str | None:
        return self.spec.type_label if self.spec and self._types else None

    def types_of(self, allocation: Allocation) -> dict[int, str]:
        if not (label := self.type_label):
            return {}
        nodes = self._nodes or {}
        pods = allocation.cache.pods.items()
        types = {id: nodes[pod.node].type if pod.node in nodes else pod.selector.get(label) for id, pod in pods}
        return {id: type for id, type in types.items() if type}

    def node_selector(self, type: str) -> dict[str, str]:
        return self.spec.node_selector | ({self.spec.type_label: type} if type else {}) if self.spec else {}

    def recount(self, allocation: Allocation) -> None:
        held = allocation.reserved + sum(
            self._units(pod.requests, pod.claims) for pod in allocation.cache.pods.values() if self._counts(pod)
        )
        if held != allocation.held:
            self._used, allocation.held, self.stale = self._used + held - allocation.held, held, True

    def plan(self, pool: Pool | None, nodes: dict[str, NodeUse] | None, now: datetime) -> PoolStatus | None:
        """Decides all grants, once every job and pod has been listed. `nodes` is for a pool that names no capacity."""
        spec = pool.spec if pool else None
        if spec != self.spec:
            self._damper = Damper()
        self.spec, self._nodes, self._now = spec, nodes, now
        for allocation in self.allocations.values():
            self.recount(allocation)
        self.stale, self.review = False, None
        allocations = [(allocation, job) for allocation in self.allocations.values() if (job := allocation.job)]
        capacity = self._measure(spec, now) if spec else None
        self._types = capacity.units_by_type if capacity else {}
        applicants = [self._applicant(allocation, job) for allocation, job in allocations]
        if spec is None or capacity is None:
            self._capacity, grants = None, [without_pool(applicant, now) for applicant in applicants]
        else:
            self._capacity = capacity.units
            grants, self.review = share_out(spec, capacity, applicants, now)
        self._offer(allocations, grants)
        if not self._damper.settled or any(pod.gone_by and self._counts(pod) for pod in self._pods()):
            self.review = min(self.review or math.inf, now.timestamp() + 1)
        return self._status(pool, allocations) if pool else None

    def _applicant(self, allocation: Allocation, job: Job) -> Applicant:
        # Members keep their size when the template is edited, so the pods tell more than it does.
        pods = [
            self._units(pod.requests, pod.claims)
            for pod in allocation.cache.pods.values()
            if pod.holds and not pod.gone_by
        ]
        allocation.units = max(pods, default=0) or self.units_of(job)
        types = self.types_of(allocation)
        training = Counter(types[id] for id in job.status.membership.member_ids if id in types)
        return Applicant(
            job, allocation.units, allocation.planned or job.status.grant, has_pods=bool(pods), training=training
        )

    def _measure(self, spec: PoolSpec, now: datetime) -> Capacity:
        if spec.capacity is not None:
            return Capacity.of_number(spec.capacity)
        capacity = Capacity.of_nodes((self._nodes or {}).values())
        return self._damper.steady(capacity, now.timestamp(), SETTLE * spec.grow_seconds)

    def _offer(self, allocations: list[tuple[Allocation, Job]], grants: list[Grant]) -> None:
        """Passes on the grants that fit within the capacity, and wakes the jobs whose share has changed."""

        def promised(allocation: Allocation, job: Job) -> int:
            return max(
                allocation.taken, *(grant.workers if grant else 0 for grant in (allocation.offered, job.status.grant))
            )

        total = sum(promised(allocation, job) * allocation.units for allocation, job in allocations)
        for (allocation, job), grant in zip(allocations, grants, strict=True):
            allocation.planned, before = grant, allocation.offered
            more = max(0, grant.workers - promised(allocation, job)) * allocation.units
            if not more or self._capacity is None or total + more <= self._capacity:
                allocation.offered, total = grant, total + more
            # A job that is as large as its grant has no use for room, unless it is replacing a worker.
            cramped = allocation.room is not None and allocation.room <= allocation.taken and grant.workers
            if allocation.offered != before or (cramped and allocation.room != self.room(job)):
                allocation.cache.wake()

    def _status(self, pool: Pool, allocations: list[tuple[Allocation, Job]]) -> PoolStatus:
        offers = [(allocation.offered, allocation.units) for allocation, _ in allocations if allocation.offered]
        return PoolStatus(
            observed_generation=pool.metadata.generation,
            capacity=self._capacity or 0,
            types=self._types or None,
            granted=sum(grant.workers * units for grant, units in offers),
            used=sum(self._units(pod.requests, pod.claims) for pod in self._pods() if self._counts(pod)),
            running=sum(grant.workers > 0 for grant, _ in offers),
            queued=sum(grant.reason in ("Queued", "Preempted") for grant, _ in offers),
        )

    def _pods(self) -> list[CachedPod]:
        return [pod for allocation in self.allocations.values() for pod in allocation.cache.pods.values()]

    def _units(self, requests: dict[str, float], claims: tuple[DeviceClaim, ...]) -> int:
        if not self.spec:
            return 0
        device_class = self.spec.claimed_class
        claimed = self.devices.claimed(claims, device_class) if claims and self.devices and device_class else 0
        return max(0, math.ceil(requests.get(self.spec.resource, 0) - 1e-9)) + claimed

    def _counts(self, pod: CachedPod) -> bool:
        if not pod.holds or (pod.gone_by and self._now and pod.gone_by + OVERDUE < self._now):
            return False
        # A node that is lost or has left the pool takes its units with it, and so those that its pods hold.
        return self._nodes is None or not pod.node or (pod.node in self._nodes and self._nodes[pod.node].ready)
