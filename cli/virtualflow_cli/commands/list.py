"""List the jobs on a cluster."""

import json
from datetime import UTC, datetime

import click

from virtualflow_api.job import Job
from virtualflow_cli import options
from virtualflow_cli.formatting import duration
from virtualflow_cli.output_lines import say

TITLES = ("NAMESPACE", "NAME", "PHASE", "WORKERS", "STEP", "LEFT", "AGE")


@click.command(help=__doc__)
@click.option("-A", "--all-namespaces", is_flag=True, help="list the jobs of every namespace")
@click.option("--json", "as_json", is_flag=True, help="print an array of the whole objects")
@options.cluster
def command(all_namespaces: bool, as_json: bool, cluster: options.ClusterFlags) -> int:
    # The Kubernetes client is slow to import, and completing a flag does not need it.
    from virtualflow_cli.remote.connection import ApiServer
    from virtualflow_cli.remote.job_reader import list_jobs

    jobs = list_jobs(connection := ApiServer(*cluster), all_namespaces)
    if as_json:
        print(json.dumps([job.to_dict() for job in jobs], indent=2))
    elif not jobs:
        say(f"There is no job in {'any namespace' if all_namespaces else f'the namespace {connection.namespace}'}.")
    else:
        rows = [row[0 if all_namespaces else 1 :] for row in (TITLES, *map(_row, jobs))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("   ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _row(job: Job) -> tuple[str, ...]:
    metadata, status, now = job.metadata, job.status, datetime.now(UTC)
    workers = 0 if status.finished else status.replicas
    return (
        metadata.namespace,
        metadata.name,
        "Deleting" if metadata.deletion_timestamp else status.phase,
        f"{workers}/{job.spec.replicas}",
        f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step),
        duration(status.seconds_left) if workers and status.seconds_left is not None else "-",
        duration(max(0, (now - (metadata.creation_timestamp or now)).total_seconds())),
    )
