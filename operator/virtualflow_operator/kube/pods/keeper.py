"""The small pods that take files over the network: the keeper of a job with no storage, and the writer of logs."""

from datetime import UTC, datetime

from virtualflow_api.job import Job
from virtualflow_api.messages import KEEPER_FOLDER
from virtualflow_operator.kube.client import PODS, Client, Object, Rejected
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, unique_name
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE
from virtualflow_operator.kube.pods.requests import amounts
from virtualflow_operator.kube.pods.side_pods import build_side_pod, build_storage_pod, mount_empty_folder
from virtualflow_operator.kube.pods.status import read_worker
from virtualflow_operator.kube.pods.volumes import stored_folder
from virtualflow_operator.kube.pods.worker import READINESS_GATE, key_variable
from virtualflow_operator.reconcile.view import Keeper, Obstacle

REQUESTS = {"cpu": "100m", "memory": "128Mi"}
"""The most that a keeper requests. Its limits stay those of a worker, since an export loads the model in it."""
LOG_WRITER_SECONDS = 1200


def keeper_name(job: Job) -> str:
    return f"{unique_name(job)}-results"


async def start_keeper(client: Client, job: Job, secret: str) -> Keeper:
    """Creates the job's keeper unless it exists, and returns how far its start has got.

    No watch covers this pod, since it is no worker. It is polled only while a worker waits for it.
    """
    namespace, name = job.metadata.namespace, keeper_name(job)
    try:
        pod = await client.find(PODS.path(namespace, name))
        pod = pod or await client.request("POST", PODS.path(namespace), build_keeper(job, secret))
    except Rejected as error:
        return Keeper(obstacle=Obstacle("Refused", f"{str(error)[:MAX_MESSAGE]}."))
    if pod.get("status", {}).get("phase") == "Failed":  # Its node rejected it. The next call makes another.
        await client.request("DELETE", PODS.path(namespace, name))
    seen = read_worker(0, pod, datetime.now(UTC))
    if seen.exit:
        return Keeper(obstacle=Obstacle("KeeperEnded", f"{name} has ended: {seen.exit.message[-MAX_MESSAGE:]}"))
    return Keeper(seen.address, seen.obstacle)


def build_keeper(job: Job, secret: str) -> Object:
    pod = build_side_pod(job, ["python3", "-m", "virtualflow.keeper", KEEPER_FOLDER])
    metadata, spec = pod["metadata"], pod["spec"]
    _make_receiver(pod, job, secret)
    metadata["name"] = keeper_name(job)
    metadata["annotations"] |= {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    spec["restartPolicy"] = "Always"  # Its folder then outlasts a crash, and a reboot of its node.
    _drop_claims(spec, spec["containers"][0])
    mount_empty_folder(spec, KEEPER_FOLDER)
    # On a node with GPUs it would keep an autoscaler from giving that node back.
    plain = {"matchExpressions": [{"key": "nvidia.com/gpu.present", "operator": "DoesNotExist"}]}
    nodes = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": plain}]}
    spec["affinity"] = {"nodeAffinity": nodes | preferred}
    return pod


def build_log_writer(job: Job, secret: str) -> Object:
    folder = stored_folder(job).replace("$", "$$")  # The kubelet expands $(NAME), and reads $$ as $.
    pod = build_storage_pod(job, "logs", ["python3", "-P", "-m", "virtualflow.log_writer", folder])
    _make_receiver(pod, job, secret)
    # It is never ready, or the job's disruption budget would count it as a pod that holds the training state.
    pod["spec"] |= {"readinessGates": [{"conditionType": READINESS_GATE}], "activeDeadlineSeconds": LOG_WRITER_SECONDS}
    return pod


def _make_receiver(pod: Object, job: Job, secret: str) -> None:
    """Makes a side pod small, and gives its command the job's key and, as the last argument, the pod's address."""
    [container] = pod["spec"]["containers"]
    # By this label the job's NetworkPolicy admits its workers, but it would not know those on their node's network.
    if not job.spec.template["spec"].get("hostNetwork"):
        pod["metadata"]["labels"][JOB_UID_LABEL] = job.metadata.uid
    address = {"name": "VIRTUALFLOW_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    container["command"].append("$(VIRTUALFLOW_ADDRESS)")
    container["env"] += [key_variable(secret), address]
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    request_little(container)


def request_little(container: Object) -> None:
    """Lowers a side pod's requests, so that it finds room where a worker would have to wait."""
    resources = container["resources"]
    for name, small in REQUESTS.items():
        if amounts(resources["limits"] | resources["requests"]).get(name, 0) > amounts(REQUESTS)[name]:
            resources["requests"][name] = small


def _drop_claims(spec: Object, container: Object) -> None:
    """Removes the persistent volumes, since a later job may need one that only one node can mount."""
    claims = {volume["name"] for volume in spec["volumes"] if volume.keys() & {"persistentVolumeClaim", "ephemeral"}}
    spec["volumes"] = [volume for volume in spec["volumes"] if volume["name"] not in claims]
    container["volumeMounts"] = [mount for mount in container["volumeMounts"] if mount["name"] not in claims]
