"""Copy the contents of a job's vf.output_dir() into a folder."""

from pathlib import Path

import click

from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.files.mirror import Mirror
from virtualflow_cli.files.source import FolderSource
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster, follow_folder
from virtualflow_cli.output_lines import warn
from virtualflow_cli.stored_run import find_run


@click.command(help=__doc__)
@options.job(f"{options.JOB}, or the folder or URL of a job's files")
@click.option(
    "-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to fill, which is made if it is missing"
)
@click.option("-f", "--follow", is_flag=True, help="keep DIR current until the job ends, as for TensorBoard")
@options.cluster
def command(source: str, output: Path, follow: bool, cluster: options.ClusterFlags) -> int:
    if blocked := [path for path in (output, *output.parents) if path.is_file()]:
        raise UserError(f"--output is {output}, but {blocked[0]} is a file. Give a folder.")
    mirror = Mirror(output)
    try:
        if reader := find_on_cluster(source, cluster):
            from virtualflow_cli.remote.output import copy_output, follow_output

            (follow_output if follow else copy_output)(reader, mirror, warn)
        else:
            _copy_here(source, mirror, follow)
    except OSError as error:
        raise UserError(f"Not all files were copied to {output}: {error}") from None
    print(printable(mirror.summary))
    return 0


def _copy_here(source: str, mirror: Mirror, follow: bool) -> None:
    run = find_run(source)
    stored = run.folder / "output"
    if stored.local and mirror.folder.resolve().is_relative_to(stored.local.resolve()):
        raise UserError(f"--output is {mirror.folder}, which is in the job's own output. Give another folder.")
    if follow and not run.local:
        raise UserError(f"--follow needs a job whose end it can see: {options.JOB}.")
    for _ in follow_folder(run.local) if follow and run.local else [None]:
        mirror.update(FolderSource(stored.url))
