"""`virtualflow report`."""

from argparse import Namespace
from pathlib import Path

from virtualflow_cli.job_source import STANDARD_INPUT, find_on_cluster, read_job
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.writing import write_report


def main(arguments: Namespace) -> int:
    source = arguments.source
    if reader := find_on_cluster(source, arguments):
        write_report(reader.read, None, arguments.output)
    else:
        folder = None if source == STANDARD_INPUT else JobFolder(Path(source))
        write_report(lambda: read_job(source, arguments), folder, arguments.output)
    print(f"Wrote {arguments.output}")
    return 0
