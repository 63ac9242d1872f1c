"""Reads a pod as a `Worker`."""

from datetime import datetime, timedelta

from virtualflow_api.job import TRAINER
from virtualflow_operator.kube.client import Object
from virtualflow_operator.kube.ownership import GROUP_LABEL, TEMPLATE_ANNOTATION, TRAINER_ANNOTATION
from virtualflow_operator.kube.pods import kueue
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE
from virtualflow_operator.kube.pods.worker import READINESS_GATE
from virtualflow_operator.reconcile.view import Exit, Obstacle, Worker

NODE_GAVE_UP = {"Evicted", "NodeLost", "NodeShutdown", "Preempting", "Shutdown", "Terminated"}
UNSEEN_ENDS = ("ContainerStatusUnknown", "Unknown")
"""With these reasons the exit code is made up. After a reboot, containerd gives every container 255 and Unknown."""
ORDINARY_WAITS = {"ContainerCreating", "PodInitializing"}
SLOW_START = timedelta(minutes=2)


def read_worker(worker: int, pod: Object, now: datetime) -> Worker:
    status, annotations = pod.get("status", {}), pod["metadata"].get("annotations", {})
    name = annotations.get(TRAINER_ANNOTATION, TRAINER)
    trainer = {c["name"]: c.get("state", {}) for c in status.get("containerStatuses", [])}.get(name, {})
    pod_ended = status.get("phase") in ("Succeeded", "Failed")
    exit = _exit(status, trainer.get("terminated")) if pod_ended or "terminated" in trainer else None
    started = "running" in trainer or "terminated" in trainer
    has_gate = {"conditionType": READINESS_GATE} in pod["spec"].get("readinessGates", [])
    return Worker(
        id=worker,
        template=annotations.get(TEMPLATE_ANNOTATION, ""),
        address=status.get("podIP") if started else None,
        exit=exit,
        disrupted=_disrupted(pod),
        lingering=exit is not None and not pod_ended and _others_run(status, name),
        obstacle=None if started or exit else _obstacle(pod, trainer, now),
        group=pod["metadata"].get("labels", {}).get(GROUP_LABEL, ""),
        node=pod["spec"].get("nodeName"),
        unplaced=not (started or exit or pod["spec"].get("nodeName")),
        gated=bool(pod["spec"].get("schedulingGates")),
        ready=_condition(pod, READINESS_GATE).get("status") == "True" if has_gate else None,
    )


def read_rejection(pod: Object) -> Obstacle | None:
    """Returns why the kubelet turned a pod away or evicted it, if it did. The scheduler may choose that node again."""
    status = pod.get("status", {})
    if status.get("phase") != "Failed" or not status.get("reason") or "deletionTimestamp" in pod["metadata"]:
        return None
    reason = status["reason"] if status["reason"].isalpha() else "NodeRejected"
    return Obstacle(reason, f"{pod['metadata']['name']}: {status.get('message', status['reason'])}"[:MAX_MESSAGE])


def _exit(status: Object, terminated: Object | None) -> Exit:
    if terminated and terminated.get("reason") not in UNSEEN_ENDS:
        # The pod's reason, such as Evicted or DeadlineExceeded, says more than the container's "Error".
        return Exit(
            terminated["exitCode"],
            terminated.get("message") or status.get("message", ""),
            status.get("reason") or terminated.get("reason", ""),
        )
    for init in status.get("initContainerStatuses", []):
        ended = init.get("state", {}).get("terminated", {})
        if ended.get("exitCode") and not status.get("reason") and ended.get("reason") not in UNSEEN_ENDS:
            what = f"Init container {init['name']} ended with exit code {ended['exitCode']} ({ended.get('reason')})."
            return Exit(ended["exitCode"], f"{what} {ended.get('message', '')}".strip(), "InitContainerFailed")
    unseen = terminated or {}
    return Exit(
        None,
        status.get("message") or unseen.get("message", "The pod ended before its trainer did."),
        status.get("reason") or unseen.get("reason", "PodFailed"),
    )


def _others_run(status: Object, trainer: str) -> bool:
    """Returns whether a container other than the trainer still runs. The pod's phase lags behind its containers."""
    return any(c["name"] != trainer and "terminated" not in c.get("state", {}) for c in status["containerStatuses"])


def _disrupted(pod: Object) -> bool:
    status = pod.get("status", {})
    if "deletionTimestamp" in pod["metadata"] or _condition(pod, "DisruptionTarget").get("status") == "True":
        return True
    # A pod that is evicted for passing its own storage limit is at fault itself: its replacement would do the same.
    return status.get("reason") in NODE_GAVE_UP and "limit" not in status.get("message", "")


def _obstacle(pod: Object, trainer: Object, now: datetime) -> Obstacle | None:
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        message = scheduled.get("message", "")[:MAX_MESSAGE]
        if pod["spec"].get("hostNetwork") and "free ports" in message:
            message = f"With hostNetwork a node takes one worker. Give each all of a node's GPUs, or drop it. {message}"
        return kueue.explain_gate(pod) or Obstacle(scheduled.get("reason", "Unschedulable"), message)
    status = pod.get("status", {})
    # Containers start in order, so one that cannot start may hold up the trainer.
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) and reason not in ORDINARY_WAITS:
            message = f"Container {container['name']}, image {container['image']}: {waiting.get('message', reason)}"
            return Obstacle(reason if reason.isalpha() else "CannotStart", message[:MAX_MESSAGE])
    # The kubelet tells of a volume that it cannot mount only in events.
    if "startTime" in status and now - datetime.fromisoformat(status["startTime"]) > SLOW_START:
        return Obstacle(
            "SlowStart",
            f"The pod is still in {trainer.get('waiting', {}).get('reason', 'Pending')}: a volume or ConfigMap may be "
            f"missing, or a large image loading. See `kubectl describe pod {pod['metadata']['name']}`.",
        )
    return None


def _condition(pod: Object, type: str) -> Object:
    return next((c for c in pod.get("status", {}).get("conditions", []) if c["type"] == type), {})
