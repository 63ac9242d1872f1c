"""The labels and annotations that put a worker's pod into a Kueue queue.

Kueue then holds the pod at a scheduling gate until it is admitted, and preempts it by deleting it.
"""

import hashlib

from virtualflow_api.job import QUEUE_LABEL, Job
from virtualflow_api.status import Gang
from virtualflow_operator.control.backend import Refused
from virtualflow_operator.kube.client import Object
from virtualflow_operator.reconcile.view import Obstacle, Worker

PREFIX = "kueue.x-k8s.io"
GATE = f"{PREFIX}/admission"
FINALIZER = f"{PREFIX}/managed"
POD_GROUP_LABEL = f"{PREFIX}/pod-group-name"


def enqueue(pod: Object, job: Job, group: str, gang: Gang | None) -> None:
    if job.spec.pool:
        message = f"The job has both spec.pool and the label {QUEUE_LABEL}, and only one can size it. Remove the label."
        raise Refused(Obstacle("PoolAndQueue", message))
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    given = job.metadata.labels or {}
    labels |= {name: given[name] for name in (QUEUE_LABEL, f"{PREFIX}/priority-class") if name in given}
    if gang:
        labels[POD_GROUP_LABEL] = f"{job.metadata.name[:40].rstrip('.-')}-{job.metadata.uid[:8]}-{gang.first}"
        # A replacement must have its seat's role. Kueue's own hash would change with the nodes that it keeps off.
        annotations[f"{PREFIX}/role-hash"] = hashlib.sha256(f"{gang.template}/{group}".encode()).hexdigest()[:8]
        annotations[f"{PREFIX}/pod-group-total-count"] = str(len(gang.seats))
        # Otherwise Kueue keeps the quota and the pods of a group that has ended, for replacements that never come.
        annotations[f"{PREFIX}/retriable-in-group"] = "false"


def blocks_its_seat(pod: Object, worker: Worker) -> bool:
    """Returns whether Kueue would keep this pod after its deletion, and so hold up its replacement or a drain.

    It lets go of a pod only once that has failed and been replaced, and one on a lost node never fails. A pod that has
    succeeded must stay: Kueue has given its quota back, and stops serving a group whose count of such pods falls.
    """
    metadata, succeeded = pod["metadata"], worker.exit is not None and worker.exit.code == 0
    return FINALIZER in metadata.get("finalizers", []) and POD_GROUP_LABEL in metadata["labels"] and not succeeded


def explain_gate(pod: Object) -> Obstacle | None:
    if all(gate["name"] != GATE for gate in pod["spec"].get("schedulingGates", [])):
        return None
    queue = pod["metadata"].get("labels", {}).get(QUEUE_LABEL)
    message = f"Kueue has yet to admit it, in the queue {queue}. `kubectl describe workloads` says why."
    return Obstacle("SchedulingGated", message)
