"""Pods from a job's template that do not train: its keeper, and those that read or write its storage."""

from virtualflow_api.job import Job, trainer_container
from virtualflow_operator.kube.client import Object
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, TRAINER_ANNOTATION, owner_of
from virtualflow_operator.kube.pods.requests import amounts
from virtualflow_operator.kube.pods.volumes import mount_claim
from virtualflow_operator.kube.pods.worker import outside_service_meshes

SCRATCH = "/virtualflow-export"
_FOR_TRAINING = (
    "initContainers",
    "resourceClaims",
    "resources",
    "hostNetwork",
    "readinessGates",
    "schedulingGates",
    "topologySpreadConstraints",
    "activeDeadlineSeconds",
)
_KEPT = ("name", "image", "imagePullPolicy", "env", "envFrom", "securityContext", "volumeMounts", "workingDir")


def build_side_pod(job: Job, command: list[str]) -> Object:
    """Returns a nameless pod with only the trainer's container, no GPU, no queue, and an empty folder at `SCRATCH`."""
    template = job.spec.template_for(None)
    spec = {name: value for name, value in template["spec"].items() if name not in _FOR_TRAINING}
    container = {name: value for name, value in trainer_container(template).items() if name in _KEPT}
    container |= {"command": command, "resources": _resources(job)}
    ours = {"TF_CPP_MIN_LOG_LEVEL": "3", "NVIDIA_VISIBLE_DEVICES": "void"}
    given = [variable for variable in container.get("env") or [] if variable.get("name") not in ours]
    container["env"] = given + [{"name": name, "value": value} for name, value in ours.items()]
    spec |= {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    spec.setdefault("automountServiceAccountToken", False)
    mount_empty_folder(spec, SCRATCH)
    labels, annotations = outside_service_meshes(template.get("metadata") or {})
    metadata = {
        "labels": {key: value for key, value in labels.items() if not key.startswith("kueue.")},
        "annotations": annotations | {TRAINER_ANNOTATION: container["name"]},
        "ownerReferences": [owner_of(job.metadata.name, job.metadata.uid)],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def build_storage_pod(job: Job, purpose: str, command: list[str]) -> Object:
    """Returns a side pod that has the job's storage, and whose name will hold the word `purpose`."""
    pod = build_side_pod(job, command)
    pod["metadata"]["generateName"] = f"{job.metadata.name[:50].rstrip('.-')}-{purpose}-"
    spec = pod["spec"]
    if job.spec.checkpoint and job.spec.checkpoint.claim_name:
        mount_claim(spec, spec["containers"][0], job.spec.checkpoint.claim_name)
        # A ReadWriteOnce claim can be had only on the node of the job's workers.
        beside = {
            "labelSelector": {"matchLabels": {JOB_UID_LABEL: job.metadata.uid}},
            "topologyKey": "kubernetes.io/hostname",
        }
        near = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": beside}]}
        spec["affinity"] = (spec.get("affinity") or {}) | {"podAffinity": near}
    return pod


def mount_empty_folder(spec: Object, path: str) -> None:
    [container], name = spec["containers"], path.lstrip("/")
    container["volumeMounts"] = [*(container.get("volumeMounts") or []), {"name": name, "mountPath": path}]
    spec["volumes"] = [*(spec.get("volumes") or []), {"name": name, "emptyDir": {}}]


def _resources(job: Job) -> Object:
    """Returns a worker's memory and disk, and at most one core. A quota may demand that every pod name these."""
    given = trainer_container(job.spec.template_for(job.spec.kinds_of_worker[0].name)).get("resources") or {}
    resources = {}
    for kind in ("requests", "limits"):
        kept = {n: value for n, value in (given.get(kind) or {}).items() if n in ("cpu", "memory", "ephemeral-storage")}
        resources[kind] = kept | {"cpu": "1"} if amounts(kept).get("cpu", 0) > 1 else kept
    return resources
