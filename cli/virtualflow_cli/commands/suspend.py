"""Have a job write a checkpoint and give up its workers, until it is resumed."""

import click

from virtualflow_cli import options
from virtualflow_cli.job_source import find_on_cluster, open_folder
from virtualflow_cli.local import suspending
from virtualflow_cli.output_lines import tell
from virtualflow_cli.suspension import tell_outcome


@click.command(help=__doc__)
@options.job()
@click.option("--force", is_flag=True, help="suspend a job that has no storage, and so loses its progress")
@options.cluster
def command(source: str, force: bool, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote import lifecycle

        return tell_outcome(lifecycle.suspend(reader, force, tell))
    return tell_outcome(suspending.suspend(open_folder(source)))
