"""The Python client's handle on one job on a cluster."""

import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from virtualflow_api.status import JobStatus
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_cli.remote.job_reader import JobReader, log
from virtualflow_cli.remote.pod_logs import PodLogs
from virtualflow_cli.remote.results import export_through_a_pod, output_through_a_pod
from virtualflow_cli.remote.updates import StatusUpdates
from virtualflow_cli.remote.workspace import packages_of

if TYPE_CHECKING:
    from virtualflow_cli.report.server import ReportServer


class RemoteJob:
    """What `Cluster.submit` and `Cluster.job` return. A request that fails raises `ClusterError`."""

    def __init__(self, reader: JobReader) -> None:
        self.name = reader.name
        self._reader = reader
        self._connection = reader.connection

    def __repr__(self) -> str:
        return f"<vfj/{self.name} in {self._connection.namespace}>"

    def status(self) -> JobStatus:
        """Returns the job's status, with its fields in snake case."""
        return self._reader.read().status

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns the status once the job has succeeded, and logs what holds it up as warnings.

        Raises `ClusterError` with the cause if it fails, and `TimeoutError` after `timeout` seconds.
        """
        deadline, updates = time.monotonic() + (math.inf if timeout is None else timeout), StatusUpdates()
        for job in self._reader.follow():
            for line in updates.of(job):
                log.log(logging.WARNING if line.warning else logging.INFO, "%s: %s", self.name, line.text)
            if not job.status.finished and time.monotonic() > deadline:
                raise TimeoutError(f"The job {self.name} is still {job.status.phase}, after {timeout} s.")
        if failed := job.status.condition("Failed"):
            raise ClusterError(f"The job {self.name} failed. {failed.reason}: {failed.message}", 0)
        return job.status

    def packages(self) -> list[str]:
        """Returns the packages that were installed for the job's requirements, each as name==version."""
        return packages_of(self._reader.read())

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Yields the lines that `virtualflow logs` prints. With `follow`, until the job ends."""
        return (line.shown for line in PodLogs(self._reader).lines(follow))

    def scale(self, replicas: int) -> None:
        """Sets how many workers the job should have."""
        if (status := self.status()).finished:
            raise ClusterError(f"The job {self.name} is not running: it is {status.phase}.", 0)
        if replicas < 1:
            raise ClusterError(f"replicas is {replicas}, and must be 1 or more. To free every pod, suspend the job.", 0)
        self._connection.request("PATCH", f"{self._reader.path}/scale", {"spec": {"replicas": replicas}})

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of `virtualflow report`."""
        from virtualflow_cli.report.writing import write_report  # It imports Matplotlib, slowly.

        write_report(self._reader.read, None, Path(path))

    def serve_report(self, port: int = 0) -> "ReportServer":
        """Serves that page on localhost and keeps it current. The result has its `url`, and `close()` stops it.

        It returns at once. By default it takes a free port.
        """
        from virtualflow_cli.report.server import ReportServer

        return ReportServer(self._reader.read, None, port)

    def export(self, path: str | os.PathLike[str]) -> str:
        """Writes the newest checkpoint's model to a file, and returns what `virtualflow export` says.

        The name ends in `.weights.h5` for a Keras job, and in `.safetensors` for a PyTorch job.
        """
        return export_through_a_pod(self._connection, self._reader.read(), Path(path), log.warning)

    def output(self, path: str | os.PathLike[str]) -> str:
        """Copies the contents of `vf.output_dir()` into a folder, and returns what `virtualflow output` says."""
        return output_through_a_pod(self._connection, self._reader.read(), Path(path), log.warning)

    def delete(self) -> None:
        """Deletes the job with its pods and its code. What is in its `checkpoint` location stays."""
        self._connection.request("DELETE", self._reader.path, {"preconditions": {"uid": self._reader.uid}})
