"""Which nodes are being drained, by an administrator or by an autoscaler."""

from collections.abc import Callable

from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.client import NODES, Object

AUTOSCALERS_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


class DrainingNodes:
    """Calls `changed` with the nodes that have begun or ceased to drain, until `task` is cancelled."""

    def __init__(self, caches: Caches, changed: Callable[[set[str]], None]) -> None:
        self.names: set[str] = set()
        self._changed = changed
        self._nodes = Cache(caches, NODES, _name_if_draining, self._compare)
        self.task = self._nodes.task

    def _compare(self) -> None:
        before, self.names = self.names, set((self._nodes.items or {}).values())
        self._changed(before ^ self.names)


def _name_if_draining(node: Object) -> str | None:
    spec = node.get("spec", {})
    draining = spec.get("unschedulable") or any(taint["key"] in AUTOSCALERS_TAINTS for taint in spec.get("taints", []))
    return node["metadata"]["name"] if draining else None
