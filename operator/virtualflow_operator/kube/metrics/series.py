"""The metrics that the operator offers to Prometheus."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from virtualflow_api.history import Entry, Mark
from virtualflow_api.job import Job
from virtualflow_api.pool import Pool
from virtualflow_api.status import Phase

disable_created_metrics()
RECONCILE_SECONDS = Histogram(
    "virtualflow_reconcile_duration_seconds", "Time of one reconcile of a job, with its requests.", registry=None
)
RECONCILE_ERRORS = Counter(
    "virtualflow_reconcile_errors", "Reconciles that failed, other than by a conflict.", registry=None
)
PAUSE_SECONDS = Histogram(
    "virtualflow_resize_pause_seconds",
    "How long training stood still for a resize.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
    registry=None,
)
LEADER = Gauge("virtualflow_leader", "1 on the leading replica, which alone reports jobs and pools.", registry=None)
FAILURES = Counter("virtualflow_worker_failures", "Workers that crashed or fell silent.", registry=None)


def _checkpoint_age(job: Job) -> float | None:
    moments = [moment.timestamp() for moment in (job.status.checkpoint_time, job.status.start_time) if moment]
    return time.time() - max(moments) if job.spec.checkpoint and job.status.replicas and moments else None


JOB_GAUGES: dict[str, tuple[str, Callable[[Job], float | None]]] = {
    "workers": ("Workers in the group.", lambda job: job.status.replicas),
    "wanted_workers": (
        "The job's replicas, or its pool's grant, or 0 while it is suspended.",
        lambda job: 0 if job.spec.suspend else job.status.grant.workers if job.status.grant else job.spec.replicas,
    ),
    "standbys": ("Workers that are too slow for the group.", lambda job: len(job.status.membership.standbys)),
    "steps": ("Steps taken.", lambda job: job.status.step),
    "planned_steps": ("The step at which the current training call ends.", lambda job: job.status.total_steps),
    "examples_per_second": ("Recent throughput.", lambda job: job.status.examples_per_second),
    "failures": ("Crashes since the job last made progress.", lambda job: job.status.failures),
    "checkpoint_age_seconds": ("Time since the job's last checkpoint, or its start if that is later.", _checkpoint_age),
    "checkpoint_interval_seconds": (
        "The job's checkpoint.everySeconds.",
        lambda job: job.spec.checkpoint.every_seconds if job.spec.checkpoint else None,
    ),
}


def count(entries: Iterable[Entry]) -> None:
    """Adds the resizes and crashes among a job's new history entries to the metrics."""
    for entry in entries:
        if isinstance(entry, Mark) and entry.pause_seconds is not None:
            PAUSE_SECONDS.observe(entry.pause_seconds)
        if entry.kind == "crash":
            FAILURES.inc()


class StateCollector(Collector):
    """Reads the operator's caches at each scrape, so that the series of a job that is gone go with it."""

    def __init__(self, jobs: Callable[[], list[Job]], pools: Callable[[], list[Pool]]) -> None:
        self._jobs = jobs
        self._pools = pools

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = self._jobs()
        phases = GaugeMetricFamily("virtualflow_jobs", "Jobs in each phase.", labels=["namespace", "phase"])
        counts = Tally((job.metadata.namespace, job.status.phase) for job in jobs)
        for namespace in sorted({namespace for namespace, _ in counts}):
            for phase in Phase:
                phases.add_metric([namespace, phase.value], counts[namespace, phase])
        yield phases
        for name, (meaning, read) in JOB_GAUGES.items():
            gauge = GaugeMetricFamily(f"virtualflow_job_{name}", meaning, labels=["namespace", "name"])
            for job in jobs:
                if not job.status.finished and (value := read(job)) is not None:
                    gauge.add_metric([job.metadata.namespace, job.metadata.name], value)
            yield gauge
        yield self._of_wrong_workers(jobs)
        yield self._of_pools("units", "Units of the pool's resource.", ("capacity", "granted", "used"))
        yield self._of_pools("jobs", "Jobs of the pool.", ("running", "queued"))

    def _of_wrong_workers(self, jobs: list[Job]) -> GaugeMetricFamily:
        """Includes jobs that have ended, since the faulty hardware is still there."""
        meaning = "The step at which an audit caught this worker computing wrongly."
        labels = ["namespace", "name", "worker", "worker_node", "gpu"]  # A scrape adds the operator's pod and node.
        gauge = GaugeMetricFamily("virtualflow_job_wrong_worker_step", meaning, labels=labels)
        for job in jobs:
            for wrong in job.status.wrong_workers or []:
                values = [job.metadata.namespace, job.metadata.name, wrong.name, wrong.node or "", wrong.gpu or ""]
                gauge.add_metric(values, wrong.step)
        return gauge

    def _of_pools(self, name: str, meaning: str, states: Iterable[str]) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"virtualflow_pool_{name}", meaning, labels=["pool", "state"])
        for pool in self._pools():
            for state in states if pool.status else ():
                gauge.add_metric([pool.metadata.name, state], getattr(pool.status, state))
        return gauge


def build_registry(state: StateCollector) -> CollectorRegistry:
    registry = CollectorRegistry()
    for collector in (state, LEADER, RECONCILE_SECONDS, RECONCILE_ERRORS, PAUSE_SECONDS, FAILURES):
        registry.register(collector)
    ProcessCollector(registry=registry)
    return registry
