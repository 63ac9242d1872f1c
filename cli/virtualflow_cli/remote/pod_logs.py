"""Reads the output of a job's workers from their pods, or from the job's storage or status once a pod has gone."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from virtualflow_api.job import TRAINER, Job
from virtualflow_cli.output_lines import Line
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_cli.remote.crash_logs import is_cut, stored_lines
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.updates import StatusUpdates
from virtualflow_operator.kube.client import PODS, Object
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, TRAINER_ANNOTATION, worker_of

LAST_LINES_SECONDS = 5


class PodLogs:
    """Merges the logs of a job's pods, or of the worker `only`. No line is repeated after a reconnection."""

    def __init__(self, reader: JobReader, only: int | None = None) -> None:
        self._reader = reader
        self._connection = reader.connection
        self._only = only
        self._lines: queue.SimpleQueue[Line] = queue.SimpleQueue()
        self._readers: dict[str, threading.Thread] = {}
        self._seen: dict[str, tuple[datetime, int]] = {}
        """For each pod, this holds the timestamp of the last line that was read, and how many lines had it."""
        self._whole: set[str] = set()
        self._has_read_storage = self._closed = False

    def lines(self, follow: bool) -> Iterator[Line]:
        """Yields every worker's every line. `Repeats` can leave out those that several print."""
        return self._follow(self._reader.follow()) if follow else self._read(self._reader.read())

    def _read(self, job: Job) -> Iterator[Line]:
        pods = self._started_pods(job)
        yield from self._kept(job, pods)
        for name, pod in pods.items():
            yield from self._read_pod(name, pod, follow=False)
        if not pods and not self._whole:
            whose = "No worker" if self._only is None else f"No worker {self._only}"
            yield Line(None, f"{whose} has output. That of a worker that left in order goes with its pod.")
            yield from StatusUpdates().of(job)

    def _follow(self, jobs: Iterator[Job]) -> Iterator[Line]:
        updates, pods = StatusUpdates(), dict[str, Object]()
        try:
            for job in jobs:
                try:
                    pods = self._started_pods(job)
                except ClusterError as error:
                    if not error.may_pass:
                        raise
                yield from self._kept(job, pods)
                for name in pods.keys() - self._whole:
                    if name not in self._readers or not self._readers[name].is_alive():
                        self._readers[name] = threading.Thread(target=self._relay, args=(name, pods[name]), daemon=True)
                        self._readers[name].start()
                if job.status.finished:
                    yield from self._last_lines(pods)
                yield from self._drain()
                yield from updates.of(job)
        finally:
            self._closed = True

    def _last_lines(self, pods: dict[str, Object]) -> Iterator[Line]:
        """Yields the rest of each log, since a reader may have been between two connections when its pod ended."""
        for name, pod in pods.items():
            if reader := self._readers.get(name):
                reader.join(LAST_LINES_SECONDS if _has_ended(pod) else LAST_LINES_SECONDS / len(pods))
            yield from self._drain()
            if name not in self._whole and not (reader and reader.is_alive()):
                yield from self._read_pod(name, pod, follow=False)

    def _drain(self) -> Iterator[Line]:
        with contextlib.suppress(queue.Empty):
            for _ in range(self._lines.qsize()):
                yield self._lines.get_nowait()

    def _relay(self, name: str, pod: Object) -> None:
        for line in self._read_pod(name, pod, follow=True):
            if self._closed:
                return
            self._lines.put(line)

    def _read_pod(self, name: str, pod: Object, follow: bool) -> Iterator[Line]:
        """Yields a pod's lines from where the last reading stopped."""
        last, repeats = self._seen.get(name, (None, 0))
        query = {"container": _trainer_name(pod), "timestamps": "true", "follow": str(follow).lower()}
        query |= {"sinceTime": f"{last:%Y-%m-%dT%H:%M:%SZ}"} if last else {}
        try:
            for data in self._connection.lines(f"{self._connection.path(PODS, name)}/log", **query):
                word, _, text = data.partition(b" ")
                if (stamp := _in_utc(word)) is None or (last and stamp < last):
                    continue
                if stamp == last and (repeats := repeats - 1) >= 0:
                    continue
                before, count = self._seen.get(name, (None, 0))
                self._seen[name] = stamp, count + 1 if stamp == before else 1
                yield Line.printed_by(name, text)
        except ClusterError as error:
            if follow and error.code != 403:
                return
            if error.code != 404:
                yield Line(None, f"The output of {name} cannot be read: {error}", warning=True)
        else:
            if follow and not _has_ended(pod):
                return
        self._whole.add(name)

    def _kept(self, job: Job, pods: dict[str, Object]) -> Iterator[Line]:
        """Yields what is kept of pods that went before they could be read: whole in the storage, or else its end."""

        def is_wanted(name: str) -> bool:
            is_known = any(name in known for known in (pods, self._seen, self._whole))
            return not is_known and (self._only is None or name == job.worker_name(self._only))

        if not self._has_read_storage:  # A worker that crashes later is followed while it runs.
            self._has_read_storage = True
            try:
                for line in stored_lines(self._connection, job, is_wanted):
                    self._whole.add(line.worker or "")
                    yield line
            except ClusterError as error:
                yield Line(None, f"The whole logs of crashed workers cannot be read. {error}", warning=True)
        for output in job.status.last_outputs or []:
            if is_wanted(output.name):
                self._whole.add(output.name)
                if is_cut(output.text):
                    yield Line(None, f"The pod {output.name} has gone. This is the end of its output.")
                for data in output.text.encode().removesuffix(b"\n").split(b"\n"):
                    yield Line.printed_by(output.name, data)

    def _started_pods(self, job: Job) -> dict[str, Object]:
        selector = f"{JOB_UID_LABEL}={job.metadata.uid}"
        pods = self._connection.request("GET", self._connection.path(PODS), labelSelector=selector)["items"]
        workers = {found[1]: pod for pod in pods if (found := worker_of(pod)) and self._only in (None, found[1])}
        return {job.worker_name(id): pod for id, pod in sorted(workers.items()) if _state(pod).keys() - {"waiting"}}


def _in_utc(stamp: bytes) -> datetime | None:
    """Parses a line's timestamp, which is in its node's time zone. Returns None for the kubelet's own errors."""
    try:
        return datetime.fromisoformat(stamp.decode()).astimezone(UTC)
    except ValueError:
        return None


def _trainer_name(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(TRAINER_ANNOTATION, TRAINER))


def _state(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((each.get("state", {}) for each in containers if each["name"] == _trainer_name(pod)), {})


def _has_ended(pod: Object) -> bool:
    return "terminated" in _state(pod)
