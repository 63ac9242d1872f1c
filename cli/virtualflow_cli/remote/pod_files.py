"""Reads a job's files through one of its pods.

While the job trains, that is the chief's. It needs no room in the cluster, and has the newest `vf.output_dir()`.
"""

import contextlib
import io
from collections.abc import Iterator

from virtualflow_api.job import Job, trainer_container
from virtualflow_cli.files.source import Source
from virtualflow_cli.files.wire import RemoteSource
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.pod_process import CutOff
from virtualflow_cli.remote.storage_pod import START_SECONDS, Warn, storage_pod
from virtualflow_operator.kube.pods.volumes import is_on_volume, stored_folder
from virtualflow_operator.kube.pods.worker import output_link

# With -P, a module in the working directory, which holds the user's code, cannot take the place of one of Python's.
SERVER = ["python3", "-P", "-m", "virtualflow_cli.files.wire"]
SILENCE_SECONDS = 300


def chief_of(job: Job) -> str | None:
    """Returns the name of the chief's pod, if the job is training."""
    return None if job.status.finished else next((each.name for each in job.status.workers if each.chief), None)


@contextlib.contextmanager
def chiefs_output(connection: ApiServer, job: Job, chief: str) -> Iterator[Source]:
    """Yields `vf.output_dir()` as the chief has it."""
    url = f"{stored_folder(job)}/output" if is_on_volume(job) else output_link(job)
    with _through(connection, job, chief, url) as source:
        yield source


@contextlib.contextmanager
def stored_files(connection: ApiServer, job: Job, warn: Warn, seconds: float = START_SECONDS) -> Iterator[Source]:
    """Yields the job's folder in its storage or its keeper. If that takes a new pod, it has `seconds` to start."""
    with contextlib.ExitStack() as stack:
        source = None
        if job.spec.checkpoint and (chief := chief_of(job)):
            with contextlib.suppress(CutOff):  # It may have just gone.
                source = stack.enter_context(_through(connection, job, chief, stored_folder(job)))
        if source is None:
            pod, url = stack.enter_context(storage_pod(connection, job, warn, seconds, is_small=True))
            source = stack.enter_context(_through(connection, job, pod["metadata"]["name"], url))
        yield source


@contextlib.contextmanager
def _through(connection: ApiServer, job: Job, pod: str, url: str) -> Iterator[Source]:
    with connection.start(pod, trainer_container(job.spec.template)["name"], SERVER, SILENCE_SECONDS) as process:
        try:
            (source := RemoteSource(url, process.send, io.BufferedReader(process))).greet()
            yield source
        except EOFError:
            said = process.errors.decode(errors="replace").strip()
            if "Traceback" in said or "No module named" in said:  # A process that was killed may have warned before.
                raise ClusterError(f"The pod {pod} cannot read {url}: {said.splitlines()[-1]}", 0) from None
            raise CutOff(f"The copy from the pod {pod} was cut off.") from None
