"""`virtualflow output`."""

from argparse import Namespace

from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import Line, print_lines


def main(arguments: Namespace) -> int:
    if blocked := [path for path in (arguments.output, *arguments.output.parents) if path.is_file()]:
        raise UserError(f"--output is {arguments.output}, but {blocked[0]} is a file. Give a folder.")
    try:
        return _copy(arguments)
    except OSError as error:
        raise UserError(f"Not all files were copied to {arguments.output}: {error}") from None


def _copy(arguments: Namespace) -> int:
    if not (reader := find_on_cluster(arguments.source, arguments)):
        return _copy_here(arguments)
    from virtualflow_cli.remote.results import output_through_a_pod

    def warn(text: str) -> None:
        print_lines([Line(None, text, warning=True)])

    print(printable(output_through_a_pod(reader.connection, reader.read(), arguments.output, warn)))
    return 0


def _copy_here(arguments: Namespace) -> int:
    from virtualflow.core.storage.folder import Folder, copy_file
    from virtualflow_cli.stored_run import find_run

    source, target = find_run(arguments.source).folder / "output", Folder(str(arguments.output.absolute()))
    arguments.output.mkdir(parents=True, exist_ok=True)
    count = sum(copy_file(source, target, name) for name in source.files())
    print(printable(f"Wrote {count} file(s) to {arguments.output}"))
    return 0
