"""Reads the whole logs of crashed workers, which the operator has put into the job's storage."""

import io
import re
from collections.abc import Callable, Iterator

from virtualflow_api.job import Job
from virtualflow_api.messages import LOGS_FOLDER
from virtualflow_api.status import MAX_OUTPUTS, OUTPUT_BYTES, OUTPUT_LINES
from virtualflow_cli.files.source import Wanted
from virtualflow_cli.output_lines import Line
from virtualflow_cli.remote.connection import ApiServer
from virtualflow_cli.remote.pod_files import stored_files

START_SECONDS = 60


def stored_lines(connection: ApiServer, job: Job, is_wanted: Callable[[str], bool]) -> Iterator[Line]:
    """Yields the stored logs of the wanted pods. It may need a pod, so it yields none if the status has all of each."""
    outputs = job.status.last_outputs or []
    lacks_some = len(outputs) >= MAX_OUTPUTS or any(is_cut(each.text) for each in outputs if is_wanted(each.name))
    if not (job.spec.checkpoint and job.status.last_failure and lacks_some):
        return
    with stored_files(connection, job, lambda warning: None, START_SECONDS) as stored:
        logs = stored / LOGS_FOLDER
        found = sorted((int(m[1]), name) for name in logs.stamps() if (m := re.fullmatch(r"worker-(\d+)\.log", name)))
        pods = {name: job.worker_name(worker) for worker, name in found}
        for name, _, pieces in logs.read([Wanted(name) for name, pod in pods.items() if is_wanted(pod)]):
            for data in io.BytesIO(b"".join(pieces)):
                yield Line.printed_by(pods[name], data)


def is_cut(text: str) -> bool:
    """Returns whether the output that the status has kept of a worker may be only the end of its log."""
    return text.count("\n") >= OUTPUT_LINES - 1 or len(text.encode()) >= OUTPUT_BYTES
