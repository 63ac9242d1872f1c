"""The flags and arguments that several commands share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from virtualflow_cli.completing import complete_job
from virtualflow_cli.frameworks import FRAMEWORKS

JOB = "a local job's DIR, or vfj/NAME"
SOURCE = f"{JOB}, or - for the output of `kubectl get vfj NAME -o json` on standard input"
STORED_RUN = f"{JOB}, or the folder or URL of a job's checkpoints"

Function = Callable[..., int]

batch_size = click.option("--batch-size", type=int, metavar="B", help="the global batch size (default: the script's)")
resume = click.option(
    "--resume",
    type=click.Choice(["IfSame", "Always", "Never"]),
    help="whether to go on from earlier checkpoints, as checkpoint.resume says (default IfSame)",
)
audit_every = click.option(
    "--audit-every", type=int, metavar="N", help="have workers check each other at every Nth step; 100 is usual"
)


def job(help: str = JOB, name: str = "source", metavar: str | None = "JOB") -> Callable[[Function], Function]:
    """Adds an argument that names a job, and that a shell can complete."""
    return click.argument(name, metavar=metavar, help=help, shell_complete=complete_job)


def framework(help: str) -> Callable[[Function], Function]:
    """Adds `--framework`, which the function gets as the name of the framework's module, or None."""
    return click.option("--framework", type=click.Choice([each.module for each in FRAMEWORKS]), help=help)


def script(help: str) -> Callable[[Function], Function]:
    """Adds the words after `--`, which the function gets as the tuple `script`."""
    return click.argument("script", nargs=-1, metavar="-- COMMAND", help=help)


class ClusterFlags(NamedTuple):
    """The flags that choose a cluster and a namespace, as kubectl's do. A flag that was not given is None."""

    namespace: str | None
    context: str | None
    kubeconfig: str | None


def cluster(function: Function) -> Function:
    """Adds `-n`, `--context` and `--kubeconfig`, which the function gets together as `cluster`."""

    @click.option("-n", "--namespace", metavar="NAMESPACE", help="the job's namespace (default: the context's)")
    @click.option("--context", metavar="CONTEXT", help="the kubeconfig's context (default: the current one)")
    @click.option("--kubeconfig", metavar="FILE", help="the kubeconfig (default: $KUBECONFIG, or ~/.kube/config)")
    @functools.wraps(function)
    def with_cluster(namespace: str | None, context: str | None, kubeconfig: str | None, **others: Any) -> int:
        return function(cluster=ClusterFlags(namespace, context, kubeconfig), **others)

    return with_cluster
