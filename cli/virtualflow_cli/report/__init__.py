"""`virtualflow report`."""

from argparse import Namespace
from pathlib import Path

from virtualflow_cli.job_source import STANDARD_INPUT, read_job
from virtualflow_cli.report.history import read_history
from virtualflow_cli.report.page import render
from virtualflow_operator.local.folder import JobFolder, LocalError


def main(arguments: Namespace) -> int:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm"):
        raise LocalError(f"-o is {output}. End its name with .html.")
    if not output.parent.is_dir():
        raise LocalError(f"-o is {output}, but there is no folder {output.parent}.")
    job = read_job(arguments.source)
    folder = None if arguments.source == STANDARD_INPUT else JobFolder(Path(arguments.source))
    output.write_text(render(job, read_history(job, folder)), encoding="utf-8")
    print(f"Wrote {output}")
    return 0
