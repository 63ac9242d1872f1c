"""The pods that hold a large workspace for a job with no storage, for as long as the job exists.

There are two, behind a Service. A new one copies the archive from the other, so either may be evicted or lost.
"""

import time

from virtualflow_api.job import GROUP, Job
from virtualflow_api.workspace import HOLDER_PORT, StoredArchive
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.manifest import IN_POD
from virtualflow_operator.kube.client import DISRUPTION_BUDGETS, NETWORK_POLICIES, Object, Resource
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, owner_of
from virtualflow_operator.kube.pods.side_pods import SCRATCH, build_side_pod

SERVICES = Resource("/api/v1", "services")
REPLICA_SETS = Resource("/apis/apps/v1", "replicasets")
SERVES_LABEL = f"{GROUP}/serves-workspace"
"""The holders have this label, and so does the preparing pod, from which the first of them copy."""
HOLDS_LABEL = f"{GROUP}/holds-workspace"
READS_LABEL = f"{GROUP}/reads-workspace"
RESOURCES = {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}}
START_SECONDS = 900


def address_of(job: Job) -> str:
    return f"http://{_service_name(job)}:{HOLDER_PORT}"


def make_serve(pod: Object, job: Job, *arguments: str) -> None:
    """Has a side pod serve its empty folder to the job's other pods."""
    [container] = pod["spec"]["containers"]
    container["command"] = [*IN_POD, "hold", SCRATCH, "$(VIRTUALFLOW_ADDRESS)", *arguments]
    container["env"].append({"name": "VIRTUALFLOW_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    container["readinessProbe"] = {"tcpSocket": {"port": HOLDER_PORT}, "periodSeconds": 2}
    pod["metadata"]["labels"][SERVES_LABEL] = job.metadata.uid


def start_holders(connection: ApiServer, job: Job, stored: StoredArchive) -> None:
    """Returns once a holder has copied the archive from the preparing pod."""
    for kind, wanted in build_holders(job, stored):
        connection.request("POST", connection.path(kind), wanted)
    path, deadline = connection.path(REPLICA_SETS, _name(job)), time.monotonic() + START_SECONDS
    while not (status := connection.request("GET", path).get("status", {})).get("readyReplicas"):
        refusals = [each["message"] for each in status.get("conditions", []) if not status.get("replicas")]
        if refusals or time.monotonic() > deadline:
            fact = "A job with no storage keeps its code and packages in two small pods, and none has started."
            raise ClusterError(" ".join([fact, *refusals, "With --checkpoint it needs neither."]), 0)
        time.sleep(0.5)


def build_holders(job: Job, stored: StoredArchive) -> list[tuple[Resource, Object]]:
    """The holders lack the labels of the job's workers, so that its disruption budget does not count them."""
    uid, pod = job.metadata.uid, build_side_pod(job, [])
    [container] = pod["spec"]["containers"]
    container |= {"env": [], "envFrom": [], "resources": RESOURCES}
    make_serve(pod, job, "--copy", stored.url, stored.sha256)
    servers, holders = {"matchLabels": {SERVES_LABEL: uid}}, {"matchLabels": {HOLDS_LABEL: uid}}
    apart = {"weight": 100, "podAffinityTerm": {"labelSelector": holders, "topologyKey": "kubernetes.io/hostname"}}
    pod["spec"]["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}}
    pod["spec"]["restartPolicy"] = "Always"
    metadata = {"labels": pod["metadata"]["labels"] | {HOLDS_LABEL: uid}, "annotations": pod["metadata"]["annotations"]}
    readers = [{"podSelector": {"matchLabels": {label: uid}}} for label in (JOB_UID_LABEL, HOLDS_LABEL, READS_LABEL)]
    specs: dict[Resource, Object] = {
        SERVICES: {"selector": servers["matchLabels"], "ports": [{"port": HOLDER_PORT}]},
        NETWORK_POLICIES: {"podSelector": servers, "policyTypes": ["Ingress"], "ingress": [{"from": readers}]},
        DISRUPTION_BUDGETS: {"selector": holders, "minAvailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
        REPLICA_SETS: {"replicas": 2, "selector": holders, "template": {"metadata": metadata, "spec": pod["spec"]}},
    }
    owned = {"ownerReferences": [owner_of(job.metadata.name, uid)]}
    return [
        (kind, {"metadata": owned | {"name": _service_name(job) if kind == SERVICES else _name(job)}, "spec": spec})
        for kind, spec in specs.items()
    ]


def _name(job: Job) -> str:
    return f"{job.metadata.name[:40].rstrip('.-')}-{job.metadata.uid[:8]}-code"


def _service_name(job: Job) -> str:
    """A job's own name may have dots, or begin with a digit, and a Service's may not."""
    return f"virtualflow-code-{job.metadata.uid[:13]}"
