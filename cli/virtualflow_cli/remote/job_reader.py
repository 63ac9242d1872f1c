"""Reads one job from its cluster, once or until it ends."""

import logging
import time
from collections.abc import Iterator

import tenacity
from pydantic import ValidationError

from virtualflow_api.job import Job
from virtualflow_cli.errors import explain
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_operator.kube.client import JOBS

log = logging.getLogger("virtualflow_client")

LOOK_SECONDS = 1.0
OUTAGE_SECONDS = 300


class JobReader:
    """Reads a job by name. It stays with the job that it first saw, and refuses a later one of the same name."""

    def __init__(self, connection: ApiServer, name: str, uid: str | None = None) -> None:
        if not name:
            raise ClusterError("Give the job's name, as in vfj/NAME.", 0)
        self.connection, self.name, self.uid = connection, name, uid
        self.last: Job | None = None
        self.path = connection.path(JOBS, name)

    def read(self) -> Job:
        try:
            job = Job.model_validate(self.connection.request("GET", self.path))
        except ValidationError as error:
            raise ClusterError(f"The job {self.name} cannot be read: {explain(error)}", 0) from None
        if self.uid not in (None, job.metadata.uid):
            raise ClusterError(f"The job {self.name} has been deleted, and another has its name.", 404)
        self.uid, self.last = job.metadata.uid, job
        return job

    def follow(self) -> Iterator[Job]:
        """Yields the job again and again until it ends. It waits out an API server that is away for a while."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, ClusterError) and e.may_pass and bool(self.uid)),
            wait=tenacity.wait_fixed(LOOK_SECONDS),
            stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
            before_sleep=_warn_of_outage,
            reraise=True,
        )
        while True:
            yield (job := retrying(self.read))
            if job.status.finished:
                return
            time.sleep(LOOK_SECONDS)


def list_jobs(connection: ApiServer, all_namespaces: bool) -> list[Job]:
    """Returns the jobs in the order of their namespaces and names. One that cannot be read is logged as a warning."""
    jobs, path = [], JOBS.path(None) if all_namespaces else connection.path(JOBS)
    for item in connection.request("GET", path)["items"]:
        try:
            jobs.append(Job.model_validate(item))
        except ValidationError as error:
            log.warning("The job %s cannot be read: %s", item["metadata"]["name"], explain(error))
    return sorted(jobs, key=lambda job: (job.metadata.namespace, job.metadata.name))


def _warn_of_outage(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        log.warning("%s. Trying again for %d s.", str(state.outcome.exception()).rstrip("."), OUTAGE_SECONDS)
