"""Write a checkpoint's model as Keras weights, or as safetensors for PyTorch."""

from pathlib import Path

import click

from virtualflow_cli import frameworks, options
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import warn


@click.command(help=__doc__)
@options.job("a checkpoint file, or a job's folder, URL or vfj/NAME for its newest checkpoint", metavar=None)
@click.option(
    "-o",
    "--output",
    required=True,
    type=Path,
    metavar="FILE",
    help="the file to write: NAME.weights.h5 for Keras, or NAME.safetensors for PyTorch",
)
@options.cluster
def command(source: str, output: Path, cluster: options.ClusterFlags) -> int:
    frameworks.of_weights_file(output)  # A wrong name is refused before any cluster is asked.
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.results import export_through_a_pod

        said = export_through_a_pod(reader.connection, reader.read(), output, warn)
    else:
        from virtualflow_cli.export_here import export_here  # Only this way needs the framework.

        said = export_here(source, output)
    print(printable(said))
    return 0
