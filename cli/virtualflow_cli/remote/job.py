"""The Python client's handle on one job on a cluster."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from virtualflow_api.status import JobStatus
from virtualflow_api.workspace import packages_of
from virtualflow_cli import replay_findings
from virtualflow_cli.comparison import Comparison, compare
from virtualflow_cli.errors import UserError
from virtualflow_cli.files.mirror import Mirror
from virtualflow_cli.output_lines import Line
from virtualflow_cli.remote import lifecycle
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_cli.remote.fetched_run import fetched_run
from virtualflow_cli.remote.job_reader import JobReader, log
from virtualflow_cli.remote.output import copy_output, follow_output
from virtualflow_cli.remote.pod_logs import PodLogs
from virtualflow_cli.remote.replaying import replay_remote
from virtualflow_cli.remote.results import export_through_a_pod
from virtualflow_cli.remote.updates import StatusUpdates
from virtualflow_cli.repeats import Repeats
from virtualflow_cli.stored_run import find_run

if TYPE_CHECKING:
    from virtualflow_cli.report.server import ReportServer


class RemoteJob:
    """What `Cluster.submit` and `Cluster.job` return. A request that fails raises `ClusterError`."""

    def __init__(self, reader: JobReader) -> None:
        self.name = reader.name
        self.namespace = reader.connection.namespace
        self._reader = reader
        self._connection = reader.connection

    def __repr__(self) -> str:
        return f"<vfj/{self.name} in {self.namespace}>"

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
                self._log(line)
            if not job.status.finished and time.monotonic() > deadline:
                raise TimeoutError(f"The job {self.name} is still {job.status.phase}, after {timeout} s.")
        if failed := job.status.condition("Failed"):
            raise ClusterError(f"The job {self.name} failed. {failed.reason}: {failed.message}", 0)
        return job.status

    def packages(self) -> list[str]:
        """Returns the packages that were installed for the job's requirements, each as name==version."""
        return packages_of(self._reader.read())

    def logs(self, follow: bool = False, all: bool = False) -> Iterator[str]:
        """Yields the lines that `virtualflow logs` prints. With `follow`, until the job ends.

        A line that several workers print comes once, unless `all` is set.
        """
        lines = PodLogs(self._reader).lines(follow)
        return (line.shown for line in (lines if all else Repeats().left_out_of(lines)))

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

    def output(self, path: str | os.PathLike[str], follow: bool = False) -> str:
        """Copies the contents of `vf.output_dir()` into a folder, and returns what `virtualflow output` says.

        With `follow`, it keeps the folder current, and returns when the job has ended.
        """
        (follow_output if follow else copy_output)(self._reader, mirror := Mirror(Path(path)), log.warning)
        return mirror.summary

    def replay(
        self, step: int, command: Sequence[str] = (), save: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Runs a step again on this machine, and returns the findings as `virtualflow replay --json` prints them.

        By default it runs the job's own command, in the code that was submitted. That needs the job's framework here.
        """
        with _as_cluster_error():
            findings = replay_remote(self._reader, step, command, None if save is None else Path(save), log.warning)
        return replay_findings.as_json(step, findings)

    def diff(self, other: "RemoteJob | str | os.PathLike[str]") -> Comparison:
        """Compares this job with another, or with a run's folder or URL.

        The result has `same`, and in `text` what `virtualflow diff` says.
        """
        with _as_cluster_error(), fetched_run(self._reader, log.warning) as run:
            if not isinstance(other, RemoteJob):
                return compare(run, find_run(os.fspath(other)))
            with fetched_run(other._reader, log.warning) as other_run:
                return compare(run, other_run)

    def suspend(self) -> JobStatus:
        """Returns the status once the job has written a checkpoint and has no pods.

        It raises `ClusterError` for a job that has started and has no storage, since that would lose its progress.
        """
        return lifecycle.suspend(self._reader, self._log).status

    def resume(self) -> JobStatus:
        """Returns the status once a suspended job trains again, or has ended, and logs what holds it up."""
        return lifecycle.resume(self._reader, self._log).status

    def delete(self) -> str:
        """Deletes the job with its pods and its code. Once it is gone, this returns what stays in its storage.

        Unlike the command, it does not ask whether the results of a job with no storage have been fetched.
        """
        return lifecycle.delete(self._reader, True, self._log)

    def _log(self, line: Line) -> None:
        log.log(logging.WARNING if line.warning else logging.INFO, "%s: %s", self.name, line.text)


@contextlib.contextmanager
def _as_cluster_error() -> Iterator[None]:
    """Gives the errors of code that also serves local jobs the one type that the client's users know."""
    try:
        yield
    except UserError as error:
        raise error if isinstance(error, ClusterError) else ClusterError(str(error), 0) from None
