"""Creates jobs on a cluster, and finds them."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from virtualflow_cli.remote.admission import fit_to_namespace
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.job import RemoteJob
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.manifest import Submission
from virtualflow_operator.kube.client import JOBS, SECRETS, VOLUME_CLAIMS
from virtualflow_operator.kube.ownership import owner_of


class Cluster:
    """A namespace of a cluster. The defaults are kubectl's, and in a pod with no kubeconfig, its service account's."""

    def __init__(
        self, namespace: str | None = None, context: str | None = None, kubeconfig: str | os.PathLike[str] | None = None
    ) -> None:
        self._connection = ApiServer(namespace, context, kubeconfig)

    def job(self, name: str) -> RemoteJob:
        """Returns a job that exists."""
        (reader := JobReader(self._connection, name.removeprefix("vfj/"))).read()
        return RemoteJob(reader)

    def submit(
        self,
        name: str,
        image: str,
        command: Sequence[str],
        *,
        virtual_nodes: int,
        replicas: int = 1,
        gpus: int = 0,
        code: str | os.PathLike[str] | None = None,
        checkpoint: str | None = None,
        batch_size: int | None = None,
        memory: str | None = None,
        env: Mapping[str, str] | None = None,
        env_from: Sequence[str] = (),
        queue: str | None = None,
        checkpoint_every: int | None = None,
        resume: str | None = None,
        audit_every: int | None = None,
        cpus: float | None = None,
        restricted: bool = False,
    ) -> RemoteJob:
        """Creates a job and returns it. The arguments are those of `virtualflow submit`."""
        submission = Submission(
            name,
            image,
            command,
            virtual_nodes,
            replicas,
            gpus,
            checkpoint,
            batch_size,
            memory,
            env or {},
            env_from,
            queue,
            checkpoint_every,
            resume,
            audit_every,
            cpus,
            restricted,
        )
        archive = submission.pack(None if code is None else Path(code))
        return RemoteJob(create(self._connection, submission, archive))


def create(connection: ApiServer, submission: Submission, archive: bytes | None) -> JobReader:
    """Creates the job and then its Secrets, which it owns so that they are deleted with it."""
    job, *secrets = fit_to_namespace(connection, submission, archive).objects(connection.namespace, archive)
    if claim := job["spec"].get("checkpoint", {}).get("claimName"):
        _require_claim(connection, claim)
    try:
        stored = connection.request("POST", connection.path(JOBS), job)
    except ClusterError as error:
        if error.code != 409:
            raise
        name, namespace = submission.name, connection.namespace
        cure = f"Choose another name, or delete it: kubectl delete vfj {name} -n {namespace}"
        raise ClusterError(f"There is already a job {name} in the namespace {namespace}. {cure}", 409) from None
    try:
        for secret in secrets:
            secret["metadata"]["ownerReferences"] = [owner_of(submission.name, stored["metadata"]["uid"])]
            connection.request("POST", connection.path(SECRETS), secret)
    except BaseException:
        with contextlib.suppress(ClusterError):
            connection.request("DELETE", connection.path(JOBS, submission.name))
        raise
    return JobReader(connection, submission.name, stored["metadata"]["uid"])


def _require_claim(connection: ApiServer, name: str) -> None:
    try:
        connection.request("GET", connection.path(VOLUME_CLAIMS, name))
    except ClusterError as error:
        if error.code == 404:
            fact = f"There is no PersistentVolumeClaim {name} in the namespace {connection.namespace}."
            raise ClusterError(f"{fact} Create it, or give a URL such as s3://bucket/path.", 404) from None
