"""Copy the contents of a job's vf.output_dir() into a folder."""

from pathlib import Path

import click

from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import warn


@click.command(help=__doc__)
@click.argument("source", metavar="JOB", help=f"{options.JOB}, or the folder or URL of a job's files")
@click.option(
    "-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to fill, which is made if it is missing"
)
@options.cluster
def command(source: str, output: Path, cluster: options.ClusterFlags) -> int:
    if blocked := [path for path in (output, *output.parents) if path.is_file()]:
        raise UserError(f"--output is {output}, but {blocked[0]} is a file. Give a folder.")
    try:
        said = _copy(source, output, cluster)
    except OSError as error:
        raise UserError(f"Not all files were copied to {output}: {error}") from None
    print(printable(said))
    return 0


def _copy(source: str, output: Path, cluster: options.ClusterFlags) -> str:
    """Returns a line that says what was copied."""
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.results import output_through_a_pod

        return output_through_a_pod(reader.connection, reader.read(), output, warn)
    from virtualflow.core.storage.folder import Folder, copy_file
    from virtualflow_cli.stored_run import find_run

    stored, target = find_run(source).folder / "output", Folder(str(output.absolute()))
    output.mkdir(parents=True, exist_ok=True)
    return f"Wrote {sum(copy_file(stored, target, name) for name in stored.files())} file(s) to {output}"
