"""Run a folder of code as a job on a cluster."""

import sys
from typing import Any

import click

from virtualflow_api.status import Phase
from virtualflow_api.workspace import packages_of
from virtualflow_cli import kubectl_yaml, options
from virtualflow_cli.errors import INTERRUPTED, UserError
from virtualflow_cli.output_lines import print_lines, say, warn
from virtualflow_cli.repeats import Repeats


@click.command(help=__doc__)
@click.option("--name", metavar="NAME", help="the job's name (default: the script's, with a number if that is taken)")
@click.option("--image", metavar="IMAGE", help="the trainer image, or one made from it (default: the install's)")
@options.framework("whose image of the install to take (default: the one that the script imports)")
@click.option("--replicas", default=1, metavar="N", help="workers to start with (default 1)")
@click.option("--virtual-nodes", type=int, required=True, metavar="V", help="slices of each batch")
@click.option("--gpus", default=0, metavar="N", help="GPUs for each worker (default 0)")
@click.option("--cpus", type=float, metavar="N", help="cores for each worker, such as 4 or 0.5")
@click.option("--memory", metavar="SIZE", help="memory for each worker, such as 16Gi")
@click.option("--code", metavar="DIR", help="the folder in which the command runs (default: ., without --image)")
@click.option("--requirements", metavar="FILE", help="packages to install, or '' (default: DIR/requirements.txt)")
@click.option("--checkpoint", metavar="PLACE", help="a claim's name, a bucket's URL, or '' (default: the install's)")
@click.option("--checkpoint-every", type=int, metavar="SECONDS", help="the time between checkpoints (default 300)")
@options.resume
@options.batch_size
@options.audit_every
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="an environment variable; repeatable")
@click.option("--env-from", multiple=True, metavar="SECRET", help="a Secret whose keys become variables; repeatable")
@click.option("--queue", metavar="QUEUE", help="the LocalQueue in which Kueue admits the workers")
@click.option("--restricted", is_flag=True, help="meet that Pod Security level (default: if the namespace enforces it)")
@click.option("--follow", is_flag=True, help="print the job's output, and exit 0 if it succeeds")
@click.option("--dry-run", is_flag=True, help="print the manifest, and create nothing")
@options.cluster
@options.script("the command that each worker runs")
def command(
    env: tuple[str, ...],
    follow: bool,
    dry_run: bool,
    cluster: options.ClusterFlags,
    script: tuple[str, ...],
    **fields: Any,
) -> int:
    # The Kubernetes client is slow to import, and completing a flag does not need it.
    from virtualflow_cli.remote.connection import ApiServer
    from virtualflow_cli.remote.creation import create, plan, preview
    from virtualflow_cli.remote.pod_logs import PodLogs

    if wrong := [text for text in env if "=" not in text[1:]]:
        raise UserError(f"--env is {wrong[0]}. Write NAME=VALUE.")
    planned = plan(command=script, env=dict(text.split("=", 1) for text in env), **fields)
    if dry_run:
        kubectl_yaml.dump_all(preview(planned, cluster, warn), sys.stdout)
        return 0

    connection = ApiServer(*cluster)
    reader = create(connection, planned, say, warn)
    created, job = reader.last, f"vfj/{reader.name}"
    assert created
    if packages := packages_of(created):
        say(f"Installed {' '.join(packages)}")
    sent = f", with {len(planned.code.archive) / 1000:,.1f} kB of code" if planned.code and planned.code.files else ""
    print(f"{job} created in the namespace {connection.namespace}{sent}", flush=True)
    if not created.spec.checkpoint:
        warn(
            "Without --checkpoint, losing every worker loses the progress, and the results go when the job is deleted."
        )
    if not follow:
        return 0
    try:
        print_lines(Repeats().left_out_of(PodLogs(reader).lines(follow=True)))
    except KeyboardInterrupt:
        say(f"The job goes on. To end it: virtualflow delete {job} -n {connection.namespace}")
        return INTERRUPTED
    assert reader.last
    status = reader.last.status
    if status.phase == Phase.SUCCEEDED and status.digest:
        print(f"digest: {status.digest}")
    return int(status.phase != Phase.SUCCEEDED)
