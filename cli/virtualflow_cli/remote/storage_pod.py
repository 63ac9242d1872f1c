"""The pods through which the command reaches a job's files: a new one with the job's storage, or the job's keeper."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from virtualflow_api.job import GROUP, Job
from virtualflow_api.messages import KEEPER_FOLDER, KEPT_RESULTS
from virtualflow_api.status import Phase
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_operator.kube.client import PODS, Object
from virtualflow_operator.kube.pods.keeper import keeper_name, request_little
from virtualflow_operator.kube.pods.side_pods import build_storage_pod
from virtualflow_operator.kube.pods.status import read_worker
from virtualflow_operator.kube.pods.volumes import stored_folder

LIFE_SECONDS = 7200
START_SECONDS = 900
FETCHED_ANNOTATION = f"{GROUP}/fetched"

Warn = Callable[[str], None]


@contextlib.contextmanager
def storage_pod(
    connection: ApiServer, job: Job, warn: Warn, seconds: float = START_SECONDS, is_small: bool = False
) -> Iterator[tuple[Object, str]]:
    """Yields a running pod, and the job's folder as that pod reaches it. The pod has `seconds` to start.

    A new pod requests a worker's memory, which a model needs, unless it `is_small`.
    """
    if not job.spec.checkpoint:
        yield find_keeper(connection, job), f"{KEEPER_FOLDER}/{KEPT_RESULTS}"
        return
    wanted = build_storage_pod(job, "export", ["sleep", str(LIFE_SECONDS)])
    if is_small:
        request_little(wanted["spec"]["containers"][0])
    with running_pod(connection, wanted, warn, seconds) as pod:
        yield pod, stored_folder(job)


@contextlib.contextmanager
def running_pod(connection: ApiServer, wanted: Object, warn: Warn, seconds: float = START_SECONDS) -> Iterator[Object]:
    """Creates a pod, yields it once it runs, and then deletes it."""
    pod = connection.request("POST", connection.path(PODS), wanted)
    try:
        _await_start(connection, pod["metadata"]["name"], warn, seconds)
        yield pod
    finally:
        with contextlib.suppress(ClusterError):  # It ends by itself, and goes with the job.
            connection.request("DELETE", connection.path(PODS, pod["metadata"]["name"]))


class NoResults(ClusterError):
    """A job with no storage has no keeper, and so none of its files can be had."""


def find_keeper(connection: ApiServer, job: Job) -> Object:
    """Returns the pod that keeps the results of a job with no storage, or raises `NoResults`."""
    fact = f"The job {job.metadata.name} has no checkpoint location"
    cure = "Submit it with --checkpoint to have its results at any time."
    if not job.spec.keep_results:
        raise NoResults(f"{fact}, and keepResults is false. {cure}", 0)
    if job.status.phase != Phase.SUCCEEDED:
        raise NoResults(f"{fact}, so it has results only once it has succeeded. It is {job.status.phase}. {cure}", 0)
    try:
        return connection.request("GET", connection.path(PODS, keeper_name(job)))
    except ClusterError as error:
        if error.code != 404:
            raise
        raise NoResults(f"{fact}, and the pod {keeper_name(job)} that kept its results is gone. {cure}", 0) from None


def note_fetched(connection: ApiServer, job: Job) -> None:
    """Marks the job's keeper, if it has one, as no longer the only place that has results of the job."""
    if not job.spec.checkpoint:
        patch = {"metadata": {"annotations": {FETCHED_ANNOTATION: "true"}}}
        with contextlib.suppress(ClusterError):
            connection.request("PATCH", connection.path(PODS, keeper_name(job)), patch)


def has_only_copy(connection: ApiServer, job: Job) -> bool:
    """Returns whether the job has a keeper from which nobody has fetched results."""
    try:
        keeper = None if job.spec.checkpoint else find_keeper(connection, job)
    except NoResults:
        return False
    return keeper is not None and FETCHED_ANNOTATION not in keeper["metadata"].get("annotations", {})


def _await_start(connection: ApiServer, name: str, warn: Warn, seconds: float) -> None:
    deadline, told, what = time.monotonic() + seconds, None, f"The pod {name}, which reaches the job's files,"
    while not (
        pod := read_worker(0, connection.request("GET", connection.path(PODS, name)), datetime.now(UTC))
    ).address:
        if pod.exit or time.monotonic() > deadline:
            cause = pod.exit or pod.obstacle
            raise ClusterError(f"{what} did not start. {cause.message if cause else ''}", 0)
        if pod.obstacle and pod.obstacle != told:
            warn(f"{what} waits. {pod.obstacle.reason}: {pod.obstacle.message}")
            told = pod.obstacle
        time.sleep(0.5)
