"""`virtualflow submit`."""

import sys
from argparse import Namespace

import yaml

from virtualflow_api.status import Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.output_lines import Line, print_lines
from virtualflow_cli.remote.cluster import create
from virtualflow_cli.remote.connection import ApiServer
from virtualflow_cli.remote.manifest import Submission
from virtualflow_cli.remote.pod_logs import PodLogs

INTERRUPTED = 130


def main(arguments: Namespace) -> int:
    submission = _submission(arguments)
    archive = submission.pack(arguments.code)
    if arguments.dry_run:
        yaml.safe_dump_all(submission.objects(arguments.namespace, archive), sys.stdout, sort_keys=False)
        return 0

    connection = ApiServer(arguments.namespace, arguments.context, arguments.kubeconfig)
    reader, job = create(connection, submission, archive), f"vfj/{submission.name}"
    sent = f", with {len(archive) / 1000:.1f} kB of code" if archive else ""
    print(f"{job} created in the namespace {connection.namespace}{sent}", flush=True)
    if not submission.checkpoint:
        _say(
            "Without --checkpoint, losing every worker loses the progress, and the results go when the job is deleted.",
            warning=True,
        )
    if not arguments.follow:
        return 0
    try:
        print_lines(PodLogs(reader).lines(follow=True))
    except KeyboardInterrupt:
        _say(f"The job goes on. To end it: kubectl delete {job} -n {connection.namespace}")
        return INTERRUPTED
    assert reader.last
    status = reader.last.status
    if status.phase == Phase.SUCCEEDED and status.digest:
        print(f"digest: {status.digest}")
    return int(status.phase != Phase.SUCCEEDED)


def _submission(arguments: Namespace) -> Submission:
    if wrong := [text for text in arguments.env if "=" not in text[1:]]:
        raise UserError(f"--env is {wrong[0]}. Write NAME=VALUE.")
    return Submission(
        name=arguments.job_name,
        image=arguments.image,
        command=arguments.command,
        virtual_nodes=arguments.virtual_nodes,
        replicas=arguments.replicas,
        gpus=arguments.gpus,
        checkpoint=arguments.checkpoint,
        batch_size=arguments.batch_size,
        memory=arguments.memory,
        env=dict(text.split("=", 1) for text in arguments.env),
        env_from=arguments.env_from,
        queue=arguments.queue,
        checkpoint_every=arguments.checkpoint_every,
        resume=arguments.resume,
        audit_every=arguments.audit_every,
        cpus=arguments.cpus,
        restricted=arguments.restricted,
    )


def _say(text: str, warning: bool = False) -> None:
    print_lines([Line(None, text, warning)])
