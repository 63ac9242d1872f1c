"""Finds out what a namespace demands of a job's pods, before the job is created."""

import dataclasses
import re

from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.manifest import Submission
from virtualflow_operator.kube.client import PODS

FLAGS = {"cpu": "--cpus", "memory": "--memory"}


def fit_to_namespace(connection: ApiServer, submission: Submission) -> Submission:
    """Returns the submission, restricted if the namespace needs that. Raises `ClusterError` if a flag is missing.

    Pods are not always restricted, because that would break images that run as root. Only a dry run shows the level,
    which may be the cluster's default and no label.
    """
    refusal = _try_pod(connection, submission)
    if "violates PodSecurity" in refusal:
        submission = dataclasses.replace(submission, restricted=True)
        refusal = _try_pod(connection, submission)
    unspecified = refusal.partition("must specify")[2]
    if flags := [flag for name, flag in FLAGS.items() if re.search(rf"\b{name} for:", unspecified)]:
        message = f"A quota in the namespace {connection.namespace} needs to know each worker's size."
        raise ClusterError(f"{message} Give {' and '.join(flags)}.", 403)
    return submission


def _try_pod(connection: ApiServer, submission: Submission) -> str:
    """Returns why a worker's pod is forbidden, or nothing. Other obstacles may pass, and the job's status has them."""
    job, *_ = submission.objects(connection.namespace)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "virtualflow-"}} | job["spec"]["template"]
    try:
        connection.request("POST", connection.path(PODS), pod, dryRun="All")
    except ClusterError as error:
        return str(error) if error.code == 403 else ""
    return ""
