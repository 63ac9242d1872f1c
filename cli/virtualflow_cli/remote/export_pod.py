"""Exporting a job's weights in a pod of its own image, which has TensorFlow, the volume and the credentials."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from virtualflow_api.job import GROUP, KIND, VERSION, Job, trainer_container
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.kube.client import PODS, Object
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, TRAINER_ANNOTATION
from virtualflow_operator.kube.pod_status import read_worker
from virtualflow_operator.kube.resources import amounts
from virtualflow_operator.kube.volumes import CLAIM_MOUNT, mount_claim

SUFFIX = ".weights.h5"
LIFE_SECONDS = 7200
START_SECONDS = 900
SCRATCH = "/virtualflow-export"
FILE = f"{SCRATCH}/model{SUFFIX}"
# It ends with the file's checksum on standard error, since a stream that is cut off looks like one that has ended.
SCRIPT = f'python3 -m virtualflow_cli export "$0" -o {FILE} >&2 && cat {FILE} && sha256sum {FILE} >&2'


def owner_of(name: str, uid: str) -> Object:
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": name, "uid": uid}


def export_through_a_pod(connection: ApiServer, job: Job, output: Path, warn: Callable[[str], None]) -> str:
    """Returns what the export said."""
    if not output.name.endswith(SUFFIX):
        raise ClusterError(f"Keras needs a weights file's name to end in {SUFFIX}, but got {output}.", 0)
    if not (checkpoint := job.spec.checkpoint):
        raise ClusterError(f"The job {job.metadata.name} keeps no checkpoints. Submit it with --checkpoint.", 0)
    if not output.parent.is_dir():
        raise ClusterError(f"The weights are to go to {output}, but there is no folder {output.parent}.", 0)
    partial = output.with_name(f".{output.name}.partial")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(partial.open("wb"))
        stack.callback(partial.unlink, missing_ok=True)
        pod = connection.request("POST", connection.path(PODS), _build_pod(job))
        stack.callback(_remove, connection, name := pod["metadata"]["name"])
        _await_start(connection, name, warn)
        source = storage_under(checkpoint.uri or CLAIM_MOUNT, job).folder
        said = _fetch(connection, pod, ["sh", "-c", SCRIPT, source], file)
        file.close()
        partial.replace(output)
    return said.replace(FILE, str(output))


def _build_pod(job: Job) -> Object:
    """The trainer alone, with no GPU, and in nobody's queue."""
    template = job.spec.template_for(None)
    spec, trainer, given = template["spec"], trainer_container(template), template.get("metadata") or {}
    for name in ("initContainers", "resourceClaims", "hostNetwork", "readinessGates", "topologySpreadConstraints"):
        spec.pop(name, None)
    kept = ("name", "image", "imagePullPolicy", "env", "envFrom", "securityContext", "volumeMounts", "workingDir")
    trainer = {name: trainer[name] for name in kept if name in trainer} | {"command": ["sleep", str(LIFE_SECONDS)]}
    trainer["resources"] = _resources(job)
    trainer["env"] = [*(trainer.get("env") or []), {"name": "TF_CPP_MIN_LOG_LEVEL", "value": "3"}]
    trainer["volumeMounts"] = [*(trainer.get("volumeMounts") or []), {"name": "export", "mountPath": SCRATCH}]
    spec |= {"containers": [trainer], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    spec["volumes"] = [*(spec.get("volumes") or []), {"name": "export", "emptyDir": {}}]
    spec.setdefault("automountServiceAccountToken", False)
    if job.spec.checkpoint and job.spec.checkpoint.claim_name:
        mount_claim(spec, trainer, job.spec.checkpoint.claim_name)
        # A ReadWriteOnce claim can be had only on the node of the job's workers.
        beside = {
            "labelSelector": {"matchLabels": {JOB_UID_LABEL: job.metadata.uid}},
            "topologyKey": "kubernetes.io/hostname",
        }
        near = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": beside}]}
        spec["affinity"] = (spec.get("affinity") or {}) | {"podAffinity": near}
    metadata = {
        "generateName": f"{job.metadata.name[:50].rstrip('.-')}-export-",
        "labels": {key: value for key, value in (given.get("labels") or {}).items() if not key.startswith("kueue.")},
        "annotations": (given.get("annotations") or {}) | {TRAINER_ANNOTATION: trainer["name"]},
        "ownerReferences": [owner_of(job.metadata.name, job.metadata.uid)],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _resources(job: Job) -> Object:
    """A worker's memory, and at most one of its cores. What a worker names, a quota may demand of every pod."""
    given = trainer_container(job.spec.template_for(job.spec.kinds_of_worker[0].name)).get("resources") or {}
    resources = {}
    for kind in ("requests", "limits"):
        kept = {name: value for name, value in (given.get(kind) or {}).items() if name in ("cpu", "memory")}
        resources[kind] = kept | {"cpu": "1"} if amounts(kept).get("cpu", 0) > 1 else kept
    return resources


def _await_start(connection: ApiServer, name: str, warn: Callable[[str], None]) -> None:
    deadline, told = time.monotonic() + START_SECONDS, None
    while not (
        pod := read_worker(0, connection.request("GET", connection.path(PODS, name)), datetime.now(UTC))
    ).address:
        if pod.exit or time.monotonic() > deadline:
            cause = pod.exit or pod.obstacle
            raise ClusterError(f"The pod {name}, which exports, did not start. {cause.message if cause else ''}", 0)
        if pod.obstacle and pod.obstacle != told:
            warn(f"The pod {name}, which exports, waits. {pod.obstacle.reason}: {pod.obstacle.message}")
            told = pod.obstacle
        time.sleep(0.5)


def _fetch(connection: ApiServer, pod: Object, command: list[str], file: BinaryIO) -> str:
    checksum, said = hashlib.sha256(), b""
    for data, text in connection.execute(pod["metadata"]["name"], pod["spec"]["containers"][0]["name"], command):
        file.write(data)
        checksum.update(data)
        said += text
    *lines, last = said.decode(errors="replace").strip().splitlines() or [""]
    if last.split() == [checksum.hexdigest(), FILE]:
        return "\n".join(text for text in lines if text.startswith(("Wrote ", "virtualflow: ")))
    if last.startswith("virtualflow: "):
        raise ClusterError(last.removeprefix("virtualflow: "), 0)
    raise ClusterError("The export failed, or was cut off. Its pod said:\n" + "\n".join([*lines[-20:], last]), 0)


def _remove(connection: ApiServer, name: str) -> None:
    with contextlib.suppress(ClusterError):  # It ends by itself, and goes with the job.
        connection.request("DELETE", connection.path(PODS, name))
