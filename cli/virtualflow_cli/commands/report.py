"""Write one self-contained page of a job's run."""

from pathlib import Path

import click

from virtualflow_cli import options
from virtualflow_cli.job_source import STANDARD_INPUT, find_on_cluster, read_job
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.writing import write_report


@click.command(help=__doc__)
@click.argument("source", help=options.SOURCE)
@click.option("-o", "--output", required=True, type=Path, metavar="FILE.html", help="the page to write")
@options.cluster
def command(source: str, output: Path, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        write_report(reader.read, None, output)
    else:
        folder = None if source == STANDARD_INPUT else JobFolder(Path(source))
        write_report(lambda: read_job(source, cluster), folder, output)
    print(f"Wrote {output}")
    return 0
