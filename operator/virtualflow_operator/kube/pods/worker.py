"""A worker's pod: the user's template, plus what the trainer needs."""

from collections.abc import Collection

from virtualflow_api.job import GROUP, Job, trainer_container
from virtualflow_api.messages import CONFIG_VARIABLE, KEY_VARIABLE, Port, WorkerConfig
from virtualflow_api.pool import POOL_LABEL
from virtualflow_api.status import Gang
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.kube.client import Object
from virtualflow_operator.kube.ownership import (
    GROUP_LABEL,
    TEMPLATE_ANNOTATION,
    TRAINER_ANNOTATION,
    WORKER_LABEL,
    owned_metadata,
)
from virtualflow_operator.kube.pods import kueue
from virtualflow_operator.kube.pods.volumes import CLAIM_MOUNT, mount_claim, require_lasting

NVIDIA_GPUS = ("nvidia.com/gpu", "nvidia.com/mig-")
GRACE_SECONDS = 300
"""The default grace period is long, because the last worker may have a large checkpoint to write."""
READINESS_GATE = f"{GROUP}/holds-state"
"""A pod with this gate is ready only while it holds the training state, so a disruption budget counts only those."""
ISTIO_INJECT = "sidecar.istio.io/inject"


def build_pod(
    job: Job,
    worker: int,
    secret: str,
    avoid_nodes: Collection[str] = (),
    pool_nodes: dict[str, str] | None = None,
    group: str = "",
    *,
    gang: Gang | None = None,
    readiness_gate: bool = False,
    claims_gpu: bool = False,
    encrypted: bool = False,
) -> Object:
    """Returns a worker's pod. Unknown fields of the template are kept, so that the API server names misspelt ones."""
    pod: Object = job.spec.template_for(group) | {"apiVersion": "v1", "kind": "Pod"}
    spec, trainer = pod["spec"], trainer_container(pod)
    pod["metadata"] = _metadata(job, worker, pod.get("metadata") or {}, trainer["name"])
    if group:
        pod["metadata"]["labels"][GROUP_LABEL] = group
    if job.queue:
        kueue.enqueue(pod, job, group, gang)

    # A worker that ends is replaced under a new id, never restarted.
    spec["restartPolicy"] = "Never"
    trainer.pop("restartPolicy", None)
    trainer.pop("restartPolicyRules", None)
    spec.setdefault("automountServiceAccountToken", False)
    spec.setdefault("terminationGracePeriodSeconds", GRACE_SECONDS)
    trainer["terminationMessagePolicy"] = "FallbackToLogsOnError"
    if readiness_gate:
        _append(spec, "readinessGates", {"conditionType": READINESS_GATE})
    if spec.get("hostNetwork"):
        _reserve_ports(trainer)

    checkpoint = job.spec.checkpoint
    config = WorkerConfig(
        id=worker,
        virtual_nodes=job.spec.virtual_nodes,
        global_batch_size=job.spec.global_batch_size,
        engine="zeromq" if encrypted else "tensorflow",
        given_gpu=claims_gpu or any(name.startswith(NVIDIA_GPUS) for name in _limited(trainer)),
        storage=storage_under(checkpoint.uri or CLAIM_MOUNT, job) if checkpoint else None,
        audit_steps=job.spec.audit.every_steps if job.spec.audit else None,
        outcome_path=trainer.get("terminationMessagePath") or "/dev/termination-log",
        output_link=output_link(job),
    )
    trainer["env"] = _environment(trainer.get("env") or [], config, secret)
    if checkpoint and checkpoint.claim_name:
        mount_claim(spec, trainer, checkpoint.claim_name)
    elif checkpoint and checkpoint.uri and not job.status.membership.number:  # A job that trains needs its workers.
        require_lasting(checkpoint.uri, spec, trainer)
    if _has_gpu(trainer):
        _mount_shared_memory(spec, trainer)
    if avoid_nodes:
        _avoid(spec, avoid_nodes)
    if job.status.wrong_nodes:
        _keep_off(spec, job.status.wrong_nodes)
    if pool_nodes:
        spec["nodeSelector"] = (spec.get("nodeSelector") or {}) | pool_nodes
    return pod


def output_link(job: Job) -> str:
    """Returns where a worker's pod has a link to `vf.output_dir()`. Only /dev/shm is writable in every pod."""
    return f"/dev/shm/virtualflow-output-{job.metadata.uid}"


def outside_service_meshes(given: Object) -> tuple[dict[str, str], dict[str, str]]:
    """Returns a template's labels and annotations, and ours that keep a mesh's proxy out unless it opts in."""
    labels = {"istio.io/dataplane-mode": "none"}
    annotations = {"linkerd.io/inject": "disabled"} | (given.get("annotations") or {})
    if ISTIO_INJECT not in annotations:
        labels[ISTIO_INJECT] = "false"
    return labels | (given.get("labels") or {}), annotations


def _metadata(job: Job, worker: int, given: Object, trainer: str) -> Object:
    owned = owned_metadata(job, job.worker_name(worker))
    labels, annotations = outside_service_meshes(given)
    annotations.setdefault("kubectl.kubernetes.io/default-container", trainer)
    labels |= owned["labels"] | {WORKER_LABEL: str(worker)}
    labels.pop(POOL_LABEL, None)
    labels.pop(GROUP_LABEL, None)
    if job.spec.pool:
        labels[POOL_LABEL] = job.spec.pool
    annotations |= {TEMPLATE_ANNOTATION: job.spec.template_hash, TRAINER_ANNOTATION: trainer}
    return given | owned | {"labels": labels, "annotations": annotations}


def key_variable(secret: str) -> Object:
    return {"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": {"name": secret, "key": "key"}}}


def _environment(given: list[Object], config: WorkerConfig, secret: str) -> list[Object]:
    ours: list[Object] = [
        # The kubelet expands $(NAME) in a value, and reads $$ as $.
        {"name": CONFIG_VARIABLE, "value": config.to_json().replace("$", "$$")},
        key_variable(secret),
    ]
    if all(variable.get("name") != "PYTHONUNBUFFERED" for variable in given):
        ours.append({"name": "PYTHONUNBUFFERED", "value": "1"})
    reserved = {variable["name"] for variable in ours}
    return [variable for variable in given if variable.get("name") not in reserved] + ours


def _reserve_ports(trainer: Object) -> None:
    """Declares host ports, so that the scheduler knows that only one worker fits on a node's own network."""
    declared = {port.get("containerPort") for port in trainer.get("ports") or []}
    for port in sorted({Port.AGENT, Port.PEER_RPC, Port.ENGINE} - declared):
        _append(trainer, "ports", {"containerPort": port, "hostPort": port})


def _limited(trainer: Object) -> list[str]:
    """Returns the names of the resources for which the container has a limit above zero."""
    limits = (trainer.get("resources") or {}).get("limits") or {}
    return [name for name, count in limits.items() if str(count) != "0"]


def _has_gpu(trainer: Object) -> bool:
    """Returns whether the container may have a GPU. Any claim counts, since what it holds is not known here."""
    claims = (trainer.get("resources") or {}).get("claims")
    return bool(claims) or any("gpu" in name or name.startswith("nvidia.com/") for name in _limited(trainer))


def _mount_shared_memory(spec: Object, trainer: Object) -> None:
    """Mounts a larger /dev/shm, because NCCL needs more than the 64 MB that a container gets."""
    if all(mount.get("mountPath", "").rstrip("/") != "/dev/shm" for mount in trainer.get("volumeMounts") or []):
        _append(spec, "volumes", {"name": "virtualflow-shm", "emptyDir": {"medium": "Memory"}})
        _append(trainer, "volumeMounts", {"name": "virtualflow-shm", "mountPath": "/dev/shm"})


def _avoid(spec: Object, nodes: Collection[str]) -> None:
    preference = {"weight": 100, "preference": {"matchFields": _none_of(nodes)}}
    _append(_within(spec, "affinity", "nodeAffinity"), "preferredDuringSchedulingIgnoredDuringExecution", preference)


def _keep_off(spec: Object, nodes: Collection[str]) -> None:
    """Forbids these nodes. A node need match only one selector term, so every term gets the rule."""
    required = _within(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = required.get("nodeSelectorTerms") or [{}]
    required["nodeSelectorTerms"] = [
        term | {"matchFields": [*(term.get("matchFields") or []), *_none_of(nodes)]} for term in terms
    ]


def _none_of(nodes: Collection[str]) -> list[Object]:
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(nodes)]


def _within(parent: Object, *fields: str) -> Object:
    for field in fields:
        parent[field] = parent = parent.get(field) or {}
    return parent


def _append(parent: Object, field: str, item: Object) -> None:
    parent[field] = [*(parent.get(field) or []), item]
