"""Reads the job that a command names: from a local folder, from a cluster, or as kubectl prints it."""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from virtualflow_api.job import KIND, Job
from virtualflow_cli.errors import UserError, explain
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.unattended import read_as_it_is
from virtualflow_cli.options import ClusterFlags

if TYPE_CHECKING:
    from virtualflow_cli.remote.job_reader import JobReader

STANDARD_INPUT = "-"
_ON_A_CLUSTER = re.compile(r"(?:vfj|virtualflowjobs?)(?:\.virtualflow\.dev)?/[^/]*", re.IGNORECASE)
MAX_BYTES = 16 << 20
LOOK_SECONDS = 0.5
_CURE = "Pipe in: kubectl get vfj NAME -o json"


def is_on_cluster(source: str) -> bool:
    """Returns whether `source` is `vfj/NAME`. A local job or checkpoint that lies at that very path is preferred."""
    path = Path(source)
    return bool(_ON_A_CLUSTER.fullmatch(source)) and not (
        path.is_file() or any(path.glob("job.json")) or any(path.glob("**/*.vfckpt"))
    )


def find_on_cluster(source: str, cluster: ClusterFlags) -> "JobReader | None":
    """Returns a reader for the job if it is on a cluster, and otherwise None."""
    if not is_on_cluster(source):
        if any(cluster):
            raise UserError(f"-n, --context and --kubeconfig are for a job on a cluster. Did you mean vfj/{source}?")
        return None
    # The Kubernetes client is slow to import.
    from virtualflow_cli.remote.connection import ApiServer
    from virtualflow_cli.remote.job_reader import JobReader

    return JobReader(ApiServer(*cluster), source.partition("/")[2])


def read_job(source: str, cluster: ClusterFlags) -> Job:
    if reader := find_on_cluster(source, cluster):
        return reader.read()
    if source != STANDARD_INPUT:
        return read_as_it_is(open_folder(source))
    if sys.stdin.isatty():
        raise UserError(f"Standard input is a terminal. {_CURE}")
    return _parse(sys.stdin.buffer.read(MAX_BYTES + 1))


def follow_job(source: str, cluster: ClusterFlags) -> Iterator[Job]:
    """Yields the job again and again, until it stops or the input ends."""
    if reader := find_on_cluster(source, cluster):
        yield from reader.follow()
        return
    for job in _follow_input() if source == STANDARD_INPUT else follow_folder(open_folder(source)):
        yield job
        if job.status.finished:
            return


def open_folder(source: str) -> JobFolder:
    if Path(source).is_file():
        raise UserError(f"{source} is a file. For a job's JSON, give - as the source, and add: < {source}")
    return JobFolder(Path(source))


def follow_folder(folder: JobFolder) -> Iterator[Job]:
    """Yields a local job again and again, until it or its `virtualflow run` has ended."""
    while True:
        has_runner = folder.locks.is_running()
        yield (job := read_as_it_is(folder))
        if job.status.finished or not has_runner:
            return
        time.sleep(LOOK_SECONDS)


def _follow_input() -> Iterator[Job]:
    """`kubectl get --watch -o json` prints one object after another, each ending on a line that is not indented."""
    data, seen = bytearray(), False
    while len(data) <= MAX_BYTES and (line := sys.stdin.buffer.readline(MAX_BYTES)):
        data += line
        if line.rstrip().endswith(b"}") and not line[:1].isspace():
            yield _parse(bytes(data))
            data, seen = bytearray(), True
    if data.strip() or not seen:
        yield _parse(bytes(data))


def _parse(data: bytes) -> Job:
    if len(data) > MAX_BYTES:
        raise UserError(f"Standard input has more than {MAX_BYTES} bytes, which no job has. {_CURE}")
    try:
        found: Any = json.loads(data)
    except (ValueError, RecursionError) as error:
        problem = f"is not JSON ({error})" if data.strip() else "is empty"
        raise UserError(f"Standard input {problem}. {_CURE}") from None
    items = found.get("items", [found]) if isinstance(found, dict) else []
    jobs = (
        [item for item in items if isinstance(item, dict) and item.get("kind") == KIND]
        if isinstance(items, list)
        else []
    )
    if len(jobs) != 1:
        raise UserError(f"Standard input holds {len(jobs)} objects of kind {KIND}, and must hold one. {_CURE}")
    try:
        return Job.model_validate(jobs[0])
    except ValidationError as error:
        raise UserError(f"The job on standard input cannot be read: {explain(error)}") from None
