"""What Kueue reads from a worker's pod. It then holds the pod at a scheduling gate, and preempts by deleting it."""

from virtualflow_api.job import QUEUE_LABEL, Job
from virtualflow_api.status import Gang
from virtualflow_operator.control.backend import Refused
from virtualflow_operator.kube.client import Object
from virtualflow_operator.reconcile.view import Obstacle

PREFIX = "kueue.x-k8s.io"
GATE = f"{PREFIX}/admission"


def enqueue(pod: Object, job: Job, gang: Gang | None) -> None:
    if job.spec.pool:
        message = f"The job has both spec.pool and the label {QUEUE_LABEL}, and only one can size it. Remove the label."
        raise Refused(Obstacle("PoolAndQueue", message))
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    given = job.metadata.labels or {}
    labels |= {name: given[name] for name in (QUEUE_LABEL, f"{PREFIX}/priority-class") if name in given}
    if gang:
        labels[f"{PREFIX}/pod-group-name"] = (
            f"{job.metadata.name[:40].rstrip('.-')}-{job.metadata.uid[:8]}-{gang.first}"
        )
        annotations[f"{PREFIX}/pod-group-total-count"] = str(len(gang.seats))
        # Otherwise Kueue keeps the quota and the pods of a group that has ended, for replacements that never come.
        annotations[f"{PREFIX}/retriable-in-group"] = "false"


def explain_gate(pod: Object) -> Obstacle | None:
    if all(gate["name"] != GATE for gate in pod["spec"].get("schedulingGates", [])):
        return None
    queue = pod["metadata"].get("labels", {}).get(QUEUE_LABEL)
    message = f"Kueue has yet to admit it, in the queue {queue}. `kubectl describe workloads` says why."
    return Obstacle("SchedulingGated", message)
