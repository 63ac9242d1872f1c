"""Print what a job's workers have printed, those that crashed too."""

from collections.abc import Iterator

import click

from virtualflow_api.job import Job
from virtualflow_cli import options
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import find_on_cluster, follow_folder, open_folder
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.output_lines import Line, print_lines
from virtualflow_cli.repeats import Repeats


@click.command(help=__doc__)
@options.job()
@click.option("-f", "--follow", is_flag=True, help="go on until the job stops")
@click.option("--worker", type=int, metavar="N", help="print only the output of the worker with this number")
@click.option("--all", "every", is_flag=True, help="print a line for each worker that printed it, and not only once")
@options.cluster
def command(source: str, follow: bool, worker: int | None, every: bool, cluster: options.ClusterFlags) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.pod_logs import PodLogs

        lines = PodLogs(reader, worker).lines(follow)
    else:
        lines = _local_lines(open_folder(source), worker, follow)
    print_lines(lines if every else Repeats().left_out_of(lines, "--all shows them."))
    return 0


def _local_lines(folder: JobFolder, worker: int | None, follow: bool) -> Iterator[Line]:
    logs, job = LogFiles(folder, worker), folder.store.read()
    for job in follow_folder(folder) if follow else ():
        yield from logs.new_lines(job, whole_only=True)
    yield from logs.new_lines(job, whole_only=False)
    if not logs.positions:
        if worker is not None:
            raise UserError(f"Worker {worker} has no log in {folder.logs}.")
        yield Line(None, f"There is no log in {folder.logs} yet.")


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
