"""Creates jobs on a cluster, and finds them."""

import builtins
import os
from collections.abc import Mapping, Sequence

from virtualflow_cli.remote.connection import ApiServer
from virtualflow_cli.remote.creation import create, plan
from virtualflow_cli.remote.job import RemoteJob
from virtualflow_cli.remote.job_reader import JobReader, list_jobs, log


class Cluster:
    """A namespace of a cluster. The defaults are kubectl's, and in a pod with no kubeconfig, its service account's."""

    def __init__(
        self, namespace: str | None = None, context: str | None = None, kubeconfig: str | os.PathLike[str] | None = None
    ) -> None:
        self._connection = ApiServer(namespace, context, kubeconfig)

    def list(self, all_namespaces: bool = False) -> builtins.list[RemoteJob]:
        """Returns the namespace's jobs, or those of all namespaces, in the order of their names."""
        found = (job.metadata for job in list_jobs(self._connection, all_namespaces))
        return [RemoteJob(JobReader(self._connection.in_namespace(job.namespace), job.name, job.uid)) for job in found]

    def job(self, name: str) -> RemoteJob:
        """Returns a job that exists."""
        (reader := JobReader(self._connection, name.removeprefix("vfj/"))).read()
        return RemoteJob(reader)

    def submit(
        self,
        name: str | None = None,
        image: str | None = None,
        command: Sequence[str] = (),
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
        requirements: str | os.PathLike[str] | None = None,
        framework: str | None = None,
    ) -> RemoteJob:
        """Creates a job and returns it. The arguments are those of `virtualflow submit`."""
        planned = plan(
            name,
            code,
            requirements,
            framework,
            image=image,
            command=command,
            virtual_nodes=virtual_nodes,
            replicas=replicas,
            gpus=gpus,
            checkpoint=checkpoint,
            batch_size=batch_size,
            memory=memory,
            env=env or {},
            env_from=env_from,
            queue=queue,
            checkpoint_every=checkpoint_every,
            resume=resume,
            audit_every=audit_every,
            cpus=cpus,
            restricted=restricted,
        )
        return RemoteJob(create(self._connection, planned, log.info, log.warning))
