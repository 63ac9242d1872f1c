"""Print what a job's workers have printed, those that crashed too."""

from collections.abc import Iterator

import click

from virtualflow_api.job import Job
from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import find_on_cluster, follow_folder, open_folder
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.output_lines import Line, print_lines, say


@click.command(help=__doc__)
@click.argument("source", metavar="JOB", help=options.JOB)
@click.option("-f", "--follow", is_flag=True, help="go on until the job stops")
@click.option("--worker", type=int, metavar="N", help="print only the output of the worker with this number")
@options.cluster
def command(source: str, follow: bool, worker: int | None, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.pod_logs import PodLogs

        print_lines(PodLogs(reader, worker).lines(follow))
        return 0
    folder = open_folder(source)
    logs, job = LogFiles(folder, worker), folder.store.read()
    for job in follow_folder(folder) if follow else ():
        print_lines(logs.new_lines(job, whole_only=True))
    print_lines(logs.new_lines(job, whole_only=False))
    if not logs.positions:
        if worker is not None:
            raise UserError(f"Worker {worker} has no log in {folder.logs}.")
        say(f"There is no log in {folder.logs} yet.")
    return 0


class LogFiles:
    """Reads the log files of a local job's workers, and remembers how far it has read each."""

    def __init__(self, folder: JobFolder, only: int | None) -> None:
        self.positions: dict[int, int] = {}
        self._folder = folder
        self._only = only

    def new_lines(self, job: Job, whole_only: bool) -> Iterator[Line]:
        """Yields what was logged since the last call. With `whole_only`, an unfinished line waits for the next call."""
        paths = {path.stem.removeprefix("worker-"): path for path in self._folder.logs.glob("worker-*.log")}
        for worker, path in sorted((int(id), path) for id, path in paths.items() if id.isdecimal()):
            if self._only in (None, worker):
                with path.open("rb") as log:
                    log.seek(self.positions.setdefault(worker, 0))
                    while (data := log.readline()) and (data.endswith(b"\n") or not whole_only):
                        self.positions[worker] += len(data)
                        yield Line.printed_by(job.worker_name(worker), data)
