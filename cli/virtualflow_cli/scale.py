"""`virtualflow scale`."""

from argparse import Namespace
from pathlib import Path

from virtualflow_api.status import Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.unattended import read_as_it_is, state_of
from virtualflow_cli.plain_text import one_line


def main(arguments: Namespace) -> int:
    if reader := find_on_cluster(arguments.dir, arguments):
        from virtualflow_cli.remote.job import RemoteJob

        RemoteJob(reader).scale(arguments.replicas)
        print(f"{reader.name} scaled to {arguments.replicas}")
        return 0
    folder = JobFolder(Path(arguments.dir))
    job = read_as_it_is(folder)
    if state_of(job) != job.status.phase:
        raise UserError(
            f"The job in {folder.path} cannot be resized, because its `virtualflow run` has ended. "
            f"Run that again, with --replicas {arguments.replicas}."
        )
    if job.status.finished or job.spec.suspend:
        state = job.status.phase if job.status.finished or job.status.phase == Phase.SUSPENDED else "stopping"
        raise UserError(f"The job in {folder.path} is not running: it is {state}.")
    folder.store.patch(replicas=arguments.replicas)
    print(f"{one_line(job.metadata.name)} scaled to {arguments.replicas}")
    return 0
