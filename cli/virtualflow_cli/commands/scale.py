"""Resize a job."""

from pathlib import Path

import click

from virtualflow_api.status import Phase
from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.unattended import read_as_it_is, state_of
from virtualflow_cli.plain_text import one_line


@click.command(help=__doc__)
@options.job()
@click.argument("replicas", type=int, metavar="N", help="how many workers the job should have")
@options.cluster
def command(source: str, replicas: int, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.job import RemoteJob

        RemoteJob(reader).scale(replicas)
        print(f"{reader.name} scaled to {replicas}")
        return 0
    folder = JobFolder(Path(source))
    job = read_as_it_is(folder)
    if state_of(job) != job.status.phase:
        raise UserError(
            f"The job in {folder.path} cannot be resized, because its `virtualflow run` has ended. "
            f"Run that again, with --replicas {replicas}."
        )
    if job.status.finished or job.spec.suspend:
        state = job.status.phase if job.status.finished or job.status.phase == Phase.SUSPENDED else "stopping"
        raise UserError(f"The job in {folder.path} is not running: it is {state}.")
    folder.store.patch(replicas=replicas)
    print(f"{one_line(job.metadata.name)} scaled to {replicas}")
    return 0
