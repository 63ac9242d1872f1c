"""Delete a job on a cluster, and say what stays in its storage."""

import click

from virtualflow_cli import options
from virtualflow_cli.completing import complete_cluster_job
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import tell


@click.command(help=__doc__)
@click.argument("source", metavar="JOB", help="vfj/NAME", shell_complete=complete_cluster_job)
@click.option("--force", is_flag=True, help="delete a job even if it holds results that exist nowhere else")
@options.cluster
def command(source: str, force: bool, cluster: options.ClusterFlags) -> int:
    if not (reader := find_on_cluster(source, cluster)):
        raise UserError(f"Give a job on a cluster, as in vfj/{source}. To delete a local job, remove its folder.")
    from virtualflow_cli.remote import lifecycle

    print(printable(lifecycle.delete(reader, force, tell)))
    return 0
