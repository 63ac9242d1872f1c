"""Have a job write a checkpoint and give up its workers, until it is resumed."""

import click

from virtualflow_cli import options
from virtualflow_cli.job_source import find_on_cluster, open_folder
from virtualflow_cli.local import suspending
from virtualflow_cli.output_lines import tell
from virtualflow_cli.suspension import tell_outcome


@click.command(help=__doc__)
@options.job()
@options.cluster
def command(source: str, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote import lifecycle

        return tell_outcome(lifecycle.suspend(reader, tell))
    return tell_outcome(suspending.suspend(open_folder(source)))
