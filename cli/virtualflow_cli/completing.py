"""Completes paths and the names of jobs for a shell. Click completes the rest."""

import glob
import os
import threading

import click
from click.shell_completion import CompletionItem

VARIABLE = "_VIRTUALFLOW_COMPLETE"
PREFIX = "vfj/"
CLUSTER_SECONDS = 4


def complete_paths(command: click.Command) -> None:
    """Has the shell offer paths for a FILE, a DIR, and each argument that has nothing better to offer."""
    for parameter in command.params:
        is_text = isinstance(parameter, click.Argument) and parameter.type.name in ("text", "Path")
        if is_text or (parameter.metavar or "").startswith(("FILE", "DIR")):
            parameter.type = click.Path(file_okay=parameter.metavar != "DIR")


def complete_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers the cluster's jobs once the word starts as `vfj/` does, and otherwise leaves paths to the shell."""
    could_be_a_path = bool(glob.glob(f"{glob.escape(typed)}*"))
    if typed.startswith(PREFIX) or (PREFIX.startswith(typed) and not could_be_a_path):
        return complete_cluster_job(context, parameter, typed)
    return [CompletionItem(typed, type="file")]


def complete_cluster_job(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers the jobs in the namespace that the flags so far choose. A cluster that is away or refuses has none."""
    from virtualflow_cli.remote.connection import ApiServer, ClusterError
    from virtualflow_cli.remote.job_reader import list_jobs

    # A credential plugin may wait too, and not only a request. The shell is stuck meanwhile.
    (give_up := threading.Timer(CLUSTER_SECONDS, os._exit, [0])).start()
    try:
        jobs = list_jobs(ApiServer(*map(context.params.get, ("namespace", "context", "kubeconfig"))), False)
    except ClusterError:
        return []
    finally:
        give_up.cancel()
    items = (CompletionItem(PREFIX + job.metadata.name, help=job.status.phase) for job in jobs)
    return [item for item in items if item.value.startswith(typed)]
