"""The cluster's nodes and what runs on them, for pools that take their capacity from nodes."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from virtualflow_api.pool import POOL_LABEL, PoolSpec
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.claims import DeviceClaim, DeviceTracker, claims_of
from virtualflow_operator.kube.client import NODES, PODS, Object
from virtualflow_operator.kube.ownership import worker_of
from virtualflow_operator.kube.pods.requests import Amounts, amounts, pod_requests
from virtualflow_operator.scheduling.capacity import NodeUse

ON_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


@dataclass(frozen=True)
class ClusterNode:
    """The parts of a node that a pool needs."""

    name: str
    labels: dict[str, str]
    allocatable: Amounts
    ready: bool
    cordoned: bool


@dataclass(frozen=True, slots=True)
class ScheduledPod:
    """Any pod that holds a part of a node. `pool` is set if it is a worker in one."""

    node: str
    pool: str | None
    requests: Amounts
    claims: tuple[DeviceClaim, ...]


class NodeTracker:
    """Follows every node and every running pod, until it is closed."""

    def __init__(self, caches: Caches, changed: Callable[[], None]) -> None:
        self._caches = caches
        caches.watch_all_pods(True)  # What changes before kopf's next request shows in the next listing.
        self._nodes = Cache(caches, NODES, _read_node, changed)
        self._pods = Cache(caches, PODS, _read_pod, changed, fieldSelector=ON_A_NODE)
        self.tasks = [self._nodes.task, self._pods.task]

    def of_pool(self, name: str, spec: PoolSpec, devices: DeviceTracker | None = None) -> dict[str, NodeUse] | None:
        """Returns the use of each of the pool's nodes by its name, or None until nodes and pods have been listed."""
        if self._nodes.items is None or self._pods.items is None:
            return None
        taken: defaultdict[tuple[str, bool], float] = defaultdict(float)
        claims: dict[DeviceClaim, ScheduledPod] = {}  # Several pods may share a claim.
        for pod in self._pods.items.values():
            taken[pod.node, pod.pool == name] += pod.requests.get(spec.resource, 0)
            claims |= dict.fromkeys(pod.claims, pod)
        offered: Counter[str] = Counter()
        if devices and (device_class := spec.claimed_class):
            offered = devices.on_nodes(device_class)
            for claim, pod in claims.items():
                taken[pod.node, pod.pool == name] += devices.claimed([claim], device_class)
        return {
            node.name: NodeUse(
                max(node.allocatable.get(spec.resource, 0), offered[node.name]),
                ours=taken[node.name, True],
                others=taken[node.name, False],
                ready=node.ready,
                cordoned=node.cordoned,
                type=node.labels.get(spec.type_label, ""),
            )
            for node in self._nodes.items.values()
            if spec.node_selector.items() <= node.labels.items()
        }

    def close(self) -> None:
        self._caches.watch_all_pods(False)
        for task in self.tasks:
            task.cancel()


def _read_node(node: Object) -> ClusterNode:
    status = node.get("status", {})
    return ClusterNode(
        node["metadata"]["name"],
        node["metadata"].get("labels", {}),
        amounts(status.get("allocatable")),
        ready=any(c["type"] == "Ready" and c["status"] == "True" for c in status.get("conditions", [])),
        cordoned=node.get("spec", {}).get("unschedulable", False),
    )


def _read_pod(pod: Object) -> ScheduledPod | None:
    if not pod["spec"].get("nodeName") or pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return None
    requests, claims = pod_requests(pod["spec"]), claims_of(pod["metadata"]["namespace"], pod)
    pool = pod["metadata"]["labels"].get(POOL_LABEL) if worker_of(pod) else None
    return ScheduledPod(pod["spec"]["nodeName"], pool, requests, claims) if requests or claims else None
