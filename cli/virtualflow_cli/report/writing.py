"""Writes a job's page to a file."""

from collections.abc import Callable
from pathlib import Path

from virtualflow_api.job import Job
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.report.history import read_history
from virtualflow_cli.report.page import render


def write_report(read_job: Callable[[], Job], folder: JobFolder | None, output: Path) -> None:
    """Checks the file's name first, and only then calls `read_job`, which may wait for input or for a cluster."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"-o is {output}. End its name with .html.")
    if not output.parent.is_dir():
        raise UserError(f"-o is {output}, but there is no folder {output.parent}.")
    job = read_job()
    output.write_text(render(job, read_history(job, folder), folder.path if folder else None), encoding="utf-8")
