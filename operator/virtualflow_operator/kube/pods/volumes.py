"""Where a worker's pod keeps the job's files."""

from pathlib import PurePosixPath

from virtualflow_api.job import Job
from virtualflow_operator.control.backend import Refused
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.kube.client import Object
from virtualflow_operator.reconcile.view import Obstacle

CLAIM_MOUNT = "/virtualflow"
GONE_WITH_THE_POD = ("emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image")


def stored_folder(job: Job) -> str:
    """Returns the path or URL at which the pods of a job with storage reach its folder."""
    assert job.spec.checkpoint
    return storage_under(job.spec.checkpoint.uri or CLAIM_MOUNT, job).folder


def is_on_volume(job: Job) -> bool:
    """Returns whether the job's workers have its folder as a path, and so write `vf.output_dir()` straight to it."""
    return job.spec.checkpoint is not None and "://" not in stored_folder(job).removeprefix("file://")


def mount_claim(spec: Object, trainer: Object, claim: str) -> None:
    # A pod that lists one claim under two volumes may never start, so use the template's volume if it has one.
    for volume in spec.get("volumes") or []:
        if (volume.get("persistentVolumeClaim") or {}).get("claimName") == claim:
            break
    else:
        volume = {"name": "virtualflow-checkpoints", "persistentVolumeClaim": {"claimName": claim}}
        spec["volumes"] = [*(spec.get("volumes") or []), volume]
    if volume["persistentVolumeClaim"].pop("readOnly", False):
        for container in spec["containers"] + (spec.get("initContainers") or []):
            for mount in container.get("volumeMounts") or []:
                if mount.get("name") == volume.get("name"):
                    mount["readOnly"] = True
    mount = {"name": volume.get("name"), "mountPath": CLAIM_MOUNT}
    trainer["volumeMounts"] = [*(trainer.get("volumeMounts") or []), mount]


def require_lasting(uri: str, spec: Object, trainer: Object) -> None:
    """Refuses a path that is in the pod itself."""
    if "://" in uri and not uri.startswith(("file://", "local://", "memory://")):
        return
    path = PurePosixPath(trainer.get("workingDir") or "", uri.removeprefix("file://").removeprefix("local://"))
    mounts = [mount for mount in trainer.get("volumeMounts") or [] if path.is_relative_to(mount.get("mountPath", "-"))]
    innermost: Object = max(mounts, key=lambda mount: len(mount["mountPath"]), default={})
    for volume in spec.get("volumes") or []:
        kinds = volume.keys() - {"name"}
        if innermost and volume.get("name") == innermost.get("name") and kinds - {*GONE_WITH_THE_POD}:
            return
    message = (
        f"checkpoint.uri is {uri[:200]}, which is a folder in the pod, so checkpoints would be lost with it. Create "
        "the job again with checkpoint.claimName, or a URL such as s3://bucket/path. Or mount a lasting volume there."
    )
    raise Refused(Obstacle("CheckpointsWouldBeLost", message))
