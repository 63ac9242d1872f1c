"""Show what a job is doing, or how it ended."""

import json
import sys
from collections.abc import Iterator

import click

from virtualflow_api.job import Job
from virtualflow_api.status import WorkerStatus
from virtualflow_api.workspace import packages_of
from virtualflow_cli import options
from virtualflow_cli.formatting import DIGEST_MEANING, latest_metrics, notable_conditions, progress
from virtualflow_cli.job_source import follow_job, read_job
from virtualflow_cli.local.unattended import state_of
from virtualflow_cli.plain_text import one_line, with_margin

CLEAR_SCREEN = "\x1b[H\x1b[J"


@click.command(help=__doc__)
@options.job(options.SOURCE, metavar=None)
@click.option("-w", "--watch", is_flag=True, help="show each change, until the job stops")
@click.option("--json", "as_json", is_flag=True, help="print the whole object, as kubectl would")
@options.cluster
def command(source: str, watch: bool, as_json: bool, cluster: options.ClusterFlags) -> int:
    shown = None
    for job in follow_job(source, cluster) if watch else [read_job(source, cluster)]:
        text = json.dumps(job.to_dict(), indent=2) if as_json else "\n".join(_describe(job))
        if text != shown:
            redrawn = watch and not as_json
            print((CLEAR_SCREEN if sys.stdout.isatty() else "\n" * bool(shown)) * redrawn + text, flush=True)
        shown = text
    return 0


def _describe(job: Job) -> Iterator[str]:
    yield from map(one_line, _summary(job))
    for condition in notable_conditions(job):
        title = one_line(f"{condition.type}={condition.status} ({condition.reason})")
        yield with_margin(f"{title}: {condition.message}")
    if job.status.digest:
        yield f"the digest is of {DIGEST_MEANING}"
        yield one_line(f"digest: {job.status.digest}")


def _summary(job: Job) -> Iterator[str]:
    status = job.status
    yield f"{job.metadata.name}: {state_of(job)}, {status.replicas} of {job.spec.replicas} worker(s)"
    yield progress(job)
    if status.metrics:
        yield f"metrics: {latest_metrics(job)}"
    first = 0
    for worker in status.workers + status.other_workers:
        yield f"  {_describe_worker(worker, first)}"
        first += worker.virtual_nodes
    if packages := packages_of(job):
        yield f"packages: {' '.join(packages)}"
    if status.grant:
        yield f"pool {job.spec.pool}: {status.grant.message}"
    if status.checkpoint_step is not None:
        yield f"checkpoint at step {status.checkpoint_step}"
    for resize in status.resizes[-5:]:
        yield f"step {resize.step}: {resize.from_} -> {resize.to} ({resize.reason}), paused {resize.pause_seconds} s"


def _describe_worker(worker: WorkerStatus, first: int) -> str:
    last = first + worker.virtual_nodes - 1
    facts = [
        worker.state or (f"virtual nodes {first}-{last}" if last > first else f"virtual node {first}"),
        worker.devices,
        worker.engine and f"over {worker.engine}",
        worker.speed and f"{worker.speed:g} virtual nodes a second",
        worker.group and f"group {worker.group}",
        worker.chief and "chief",
    ]
    return (
        f"{worker.name}{f' (pid {worker.pid})' if worker.pid else ''}: {', '.join(str(fact) for fact in facts if fact)}"
    )
