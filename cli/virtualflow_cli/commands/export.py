"""Write a checkpoint's model as Keras weights."""

from pathlib import Path

import click

from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import warn


@click.command(help=__doc__)
@click.argument("source", help="a checkpoint file, or a job's folder, URL or vfj/NAME for its newest checkpoint")
@click.option("-o", "--output", required=True, type=Path, metavar="FILE.weights.h5", help="the file to write")
@options.cluster
def command(source: str, output: Path, cluster: options.ClusterFlags) -> int:
    if not output.name.endswith(".weights.h5"):
        raise UserError(f"Keras needs a weights file's name to end in .weights.h5, but got {output}.")
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.results import export_through_a_pod

        said = export_through_a_pod(reader.connection, reader.read(), output, warn)
    else:
        from virtualflow_cli.export_here import export_here  # Only this way needs TensorFlow.

        said = export_here(source, output)
    print(printable(said))
    return 0
