"""`virtualflow export`."""

from argparse import Namespace

from virtualflow_cli.formatting import printable
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import Line, print_lines


def main(arguments: Namespace) -> int:
    if not (reader := find_on_cluster(arguments.source, arguments)):
        from virtualflow_cli.export_here import export_here  # It needs TensorFlow.

        return export_here(arguments)
    from virtualflow_cli.remote.results import export_through_a_pod

    def warn(text: str) -> None:
        print_lines([Line(None, text, warning=True)])

    print(printable(export_through_a_pod(reader.connection, reader.read(), arguments.output, warn)))
    return 0
