"""A stand-in for Kueue's handling of plain pods, with the rules of its `pkg/controller/jobs/pod`.

Where its releases differ, it takes the stricter rule: a pod that has succeeded does not count as ready.
"""

import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Protocol

PREFIX = "kueue.x-k8s.io"
GATE = {"name": f"{PREFIX}/admission"}
FINALIZER = f"{PREFIX}/managed"
GROUP = f"{PREFIX}/pod-group-name"
ROLE_FIELDS = ("nodeSelector", "affinity", "tolerations", "runtimeClassName", "priority", "resourceClaims")

Pod = dict[str, Any]


class Pods(Protocol):
    """What Kueue does to pods, each by its name."""

    def ungate(self, name: str) -> None: ...

    def finalize(self, name: str) -> None: ...

    def delete(self, name: str) -> None: ...


@dataclass
class Workload:
    roles: Counter[str]
    admitted: bool = False
    evicted: bool = False
    finished: bool = False
    reclaimed: int = 0
    unready_since: float | None = None

    @property
    def quota(self) -> int:
        return self.roles.total() - self.reclaimed if self.admitted and not self.finished else 0


@dataclass
class Kueue:
    """One queue, whose quota is a number of pods. Each pod comes with `GATE` and `FINALIZER`, as from the webhook."""

    api: Pods
    quota: int
    ready_seconds: float = 1800
    """The timeout of `waitForPodsReady`, for the start and for a recovery."""
    workloads: dict[str, Workload] = field(default_factory=dict)
    complaints: list[str] = field(default_factory=list)
    """What it had against its pods. A job that follows the rules causes none."""

    @property
    def used(self) -> int:
        return sum(workload.quota for workload in self.workloads.values())

    def reconcile(self, pods: list[Pod], now: float) -> None:
        """Takes all pods, oldest first."""
        groups: dict[str, list[Pod]] = defaultdict(list)
        for pod in pods:
            if GROUP not in pod["metadata"]["labels"] and _deleted(pod):
                self._finalize([pod])
            else:
                groups[pod["metadata"]["labels"].get(GROUP, _name(pod))].append(pod)
        self.workloads = {name: workload for name, workload in self.workloads.items() if name in groups}
        for name, members in groups.items():
            if workload := self.workloads.get(name) or self._compose(name, members):
                self._serve(name, workload, self._keep(workload, members), now)

    def _compose(self, name: str, pods: list[Pod]) -> Workload | None:
        self._finalize([pod for pod in pods if not _active(pod)])
        size = int(pods[0]["metadata"]["annotations"].get(f"{PREFIX}/pod-group-total-count", 1))
        if len(active := [pod for pod in pods if _active(pod)]) >= size:
            self.workloads[name] = Workload(Counter(map(_role, active[:size])))
        return self.workloads.get(name)

    def _keep(self, workload: Workload, pods: list[Pod]) -> list[Pod]:
        """Deletes pods that are too many, and lets go of those that have been replaced. Returns the others."""
        self.complaints += [f"{_name(pod)} has an unknown role" for pod in pods if _role(pod) not in workload.roles]
        kept = []
        for role, count in workload.roles.items():
            active = [pod for pod in pods if _role(pod) == role and _active(pod)]
            active.sort(key=lambda pod: (not _held(pod), _gated(pod)))
            for pod in active[count:]:
                self.complaints.append(f"{_name(pod)} is one too many")
                self._finalize([pod])
                self.api.delete(_name(pod))
            inactive = [pod for pod in pods if _role(pod) == role and not _active(pod)]
            unreplaced = max(0, count - len(active))
            self._finalize(inactive[unreplaced:])
            kept += active[:count] + inactive[:unreplaced]
        return kept

    def _serve(self, name: str, workload: Workload, pods: list[Pod], now: float) -> None:
        succeeded, size = sum(_phase(pod) == "Succeeded" for pod in pods), workload.roles.total()
        final = any(pod["metadata"]["annotations"].get(f"{PREFIX}/retriable-in-group") == "false" for pod in pods)
        if workload.finished or succeeded == size or ((final or size == 1) and all(map(_ended, pods))):
            workload.finished = True
            return self._finalize(pods)
        if workload.admitted and succeeded < workload.reclaimed:
            return self.complaints.append(f"{name} cannot take back quota that was reclaimed")
        workload.reclaimed = succeeded

        if not workload.admitted or sum(map(_ready, pods)) == size:
            workload.unready_since = None
        elif workload.unready_since is None:
            workload.unready_since = now
        elif now - workload.unready_since > self.ready_seconds and not workload.evicted:
            self.complaints.append(f"{name} was not ready in time")
            workload.evicted = True

        if workload.evicted:
            for pod in pods:
                if not (_deleted(pod) or _gated(pod) or _ended(pod)):
                    self.api.delete(_name(pod))
            workload.admitted = workload.evicted = any(_phase(pod) == "Running" for pod in pods)
        elif workload.admitted or self.used + size - succeeded <= self.quota:
            workload.admitted = True
            for pod in pods:
                if _gated(pod) and not _deleted(pod):
                    self.api.ungate(_name(pod))

    def _finalize(self, pods: list[Pod]) -> None:
        for pod in filter(_held, pods):
            self.api.finalize(_name(pod))


def _role(pod: Pod) -> str:
    spec = pod["spec"]
    shape = [[spec.get(name) for name in ROLE_FIELDS], [each.get("resources") for each in spec["containers"]]]
    computed = hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()[:8]
    return str(pod["metadata"]["annotations"].get(f"{PREFIX}/role-hash", computed))


def _active(pod: Pod) -> bool:
    """A pod that has succeeded counts, and so does one that is being deleted from its node."""
    return _phase(pod) != "Failed" and not (_deleted(pod) and not pod["spec"].get("nodeName"))


def _ready(pod: Pod) -> bool:
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", []))


def _name(pod: Pod) -> str:
    return str(pod["metadata"]["name"])


def _phase(pod: Pod) -> str:
    return str(pod["status"]["phase"])


def _ended(pod: Pod) -> bool:
    return _phase(pod) in ("Succeeded", "Failed")


def _deleted(pod: Pod) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _gated(pod: Pod) -> bool:
    return GATE in pod["spec"].get("schedulingGates", [])


def _held(pod: Pod) -> bool:
    return FINALIZER in pod["metadata"].get("finalizers", [])
