"""What the platform team has set for jobs that do not say otherwise. The chart writes it, from `jobDefaults`."""

import dataclasses

from virtualflow_api.model import Model
from virtualflow_cli import frameworks
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.manifest import Submission
from virtualflow_operator.kube.client import Resource

CONFIG_MAPS = Resource("/api/v1", "configmaps")
NAME = "virtualflow-defaults"
CLUSTER_WIDE = "kube-public"
"""The namespace of the defaults for all namespaces. Every cluster has it, so a user need not know the operator's."""


class Defaults(Model):
    """The keys of the ConfigMap. One that is not set is empty."""

    image: str = ""
    gpu_image: str = ""
    torch_image: str = ""
    torch_gpu_image: str = ""
    checkpoint: str = ""
    package_index: str = ""
    env_from: str = ""


def read_defaults(connection: ApiServer) -> Defaults:
    """Returns the cluster's defaults, each overridden by the namespace's own."""
    found: dict[str, str] = {}
    for path in (CONFIG_MAPS.path(CLUSTER_WIDE, NAME), connection.path(CONFIG_MAPS, NAME)):
        try:
            found |= connection.request("GET", path).get("data") or {}
        except ClusterError as error:
            if error.code not in (403, 404):  # Where the chart sets no defaults, it grants no right to read them.
                raise
    return Defaults.model_validate(found)


def apply_defaults(connection: ApiServer, submission: Submission, framework: str) -> Submission:
    """Fills in what the submission leaves open. `framework` is the module that its script uses."""
    defaults, image = read_defaults(connection), submission.image
    if image is None:
        is_torch = framework == frameworks.TORCH.module
        key, plain, for_gpus = (
            ("torchImage", defaults.torch_image, defaults.torch_gpu_image)
            if is_torch
            else ("image", defaults.image, defaults.gpu_image)
        )
        if not (image := (submission.gpus > 0 and for_gpus) or plain):
            title = (frameworks.TORCH if is_torch else frameworks.TENSORFLOW).title
            raise ClusterError(
                f"This cluster has no default image for {title} in the namespace {connection.namespace}. Give --image "
                f"and --code, or have its administrator set the chart's value jobDefaults.{key}.",
                0,
            )
    return dataclasses.replace(
        submission,
        image=image,
        checkpoint=defaults.checkpoint if submission.checkpoint is None else submission.checkpoint,
        package_index=defaults.package_index or None,
        shared_secret=defaults.env_from or None,
    )
