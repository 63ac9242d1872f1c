"""Write one self-contained page of a job's run, or serve it and keep it current."""

import contextlib
import threading
from functools import partial
from pathlib import Path

import click

from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import STANDARD_INPUT, find_on_cluster, read_job
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.server import ReportServer
from virtualflow_cli.report.writing import write_report


@click.command(help=__doc__)
@options.job(options.SOURCE, metavar=None)
@click.option("-o", "--output", type=Path, metavar="FILE.html", help="the page to write")
@click.option("--serve", is_flag=True, help="serve the page on localhost instead, until Ctrl-C")
@click.option("--port", type=int, metavar="N", help="the port for --serve (default: a free one)")
@options.cluster
def command(source: str, output: Path | None, serve: bool, port: int | None, cluster: options.ClusterFlags) -> int:
    if serve == bool(output):
        raise UserError("Give either -o FILE.html to write the page, or --serve to watch it in a browser.")
    if port is not None and not serve:
        raise UserError("--port is for --serve.")
    if serve and source == STANDARD_INPUT:
        raise UserError("--serve reads the job again and again, so it needs a folder or vfj/NAME, not standard input.")
    reader = find_on_cluster(source, cluster)
    read = reader.read if reader else partial(read_job, source, cluster)
    folder = None if reader or source == STANDARD_INPUT else JobFolder(Path(source))
    if output:
        write_report(read, folder, output)
        print(f"Wrote {output}")
        return 0
    with ReportServer(read, folder, port or 0) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving the report at {server.url} until you press Ctrl-C.", flush=True)
        threading.Event().wait()
    return 0
