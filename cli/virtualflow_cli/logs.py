"""`virtualflow logs`."""

from argparse import Namespace
from collections.abc import Iterator

from virtualflow_api.job import Job
from virtualflow_cli.job_source import find_on_cluster, follow_folder, open_folder
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.output_lines import Line, print_lines


def main(arguments: Namespace) -> int:
    if reader := find_on_cluster(arguments.job, arguments):
        from virtualflow_cli.remote.pod_logs import PodLogs

        print_lines(PodLogs(reader, arguments.worker).lines(arguments.follow))
        return 0
    folder = open_folder(arguments.job)
    logs, job = LogFiles(folder, arguments.worker), folder.store.read()
    for job in follow_folder(folder) if arguments.follow else ():
        print_lines(logs.new_lines(job, whole_only=True))
    print_lines(logs.new_lines(job, whole_only=False))
    if not logs.positions:
        print_lines([Line(None, f"There is no such log in {folder.logs}.")])
    return 0


class LogFiles:
    def __init__(self, folder: JobFolder, only: int | None) -> None:
        self.positions: dict[int, int] = {}
        self._folder = folder
        self._only = only

    def new_lines(self, job: Job, whole_only: bool) -> Iterator[Line]:
        paths = {path.stem.removeprefix("worker-"): path for path in self._folder.logs.glob("worker-*.log")}
        for worker, path in sorted((int(id), path) for id, path in paths.items() if id.isdecimal()):
            if self._only in (None, worker):
                with path.open("rb") as log:
                    log.seek(self.positions.setdefault(worker, 0))
                    while (data := log.readline()) and (data.endswith(b"\n") or not whole_only):
                        self.positions[worker] += len(data)
                        yield Line.printed_by(job.worker_name(worker), data)
