"""The devices that pods claim through Dynamic Resource Allocation, which show in no request or limit."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from virtualflow_api.job import trainer_container
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.client import (
    CLAIM_TEMPLATES,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    Client,
    Object,
    Rejected,
    Resource,
)

NVIDIA_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com")

T = TypeVar("T")
Counts = Counter[str]
"""The number of devices of each class."""
Named = tuple[tuple[str, str], Counts]


@dataclass(frozen=True, slots=True)
class DeviceClaim:
    """A pod's reference to a ResourceClaim, or to the template from which one is made."""

    namespace: str
    template: str
    name: str
    """The name of the ResourceClaim, or an empty string until there is one."""


def claims_of(namespace: str, pod: Object, only: Iterable[str] | None = None) -> tuple[DeviceClaim, ...]:
    """Returns the claims of a pod or a pod template. `only` limits them to those with the given names."""
    made = {c["name"]: c.get("resourceClaimName") for c in pod.get("status", {}).get("resourceClaimStatuses", [])}
    return tuple(
        DeviceClaim(
            namespace,
            str(entry.get("resourceClaimTemplateName") or ""),
            str(entry.get("resourceClaimName") or made.get(entry.get("name")) or ""),
        )
        for entry in pod["spec"].get("resourceClaims") or []
        if only is None or entry.get("name") in only
    )


async def claims_a_gpu(client: Client, namespace: str, template: Object) -> bool:
    """Returns whether the trainer of a pod template claims an NVIDIA GPU, as far as its claims can be read."""
    used = [entry.get("name") for entry in (trainer_container(template).get("resources") or {}).get("claims") or []]
    for claim in claims_of(namespace, template, used):
        kind, read = (RESOURCE_CLAIMS, _read_claim) if claim.name else (CLAIM_TEMPLATES, _read_template)
        try:
            found = await client.request("GET", kind.path(namespace, claim.name or claim.template or "-"))
        except Rejected:
            continue
        if any(read(found)[1][name] for name in NVIDIA_CLASSES):
            return True
    return False


class DeviceTracker:
    """Follows all claims, their templates, and the devices of all nodes, until its tasks are cancelled."""

    def __init__(self, caches: Caches, changed: Callable[[], None]) -> None:
        self._index: tuple[dict[tuple[str, str], Counts], ...] | None = None

        def outdate() -> None:
            self._index = None
            changed()

        def follow(kind: Resource, read: Callable[[Object], T | None]) -> Cache[T]:
            return Cache(caches, kind, read, outdate, optional=True)

        self._claims, self._templates = follow(RESOURCE_CLAIMS, _read_claim), follow(CLAIM_TEMPLATES, _read_template)
        self._slices = follow(RESOURCE_SLICES, _read_slice)
        self.tasks = [self._claims.task, self._templates.task, self._slices.task]

    @property
    def is_listed(self) -> bool:
        return None not in (self._claims.items, self._templates.items, self._slices.items)

    def claimed(self, claims: Iterable[DeviceClaim], device_class: str) -> int:
        if self._index is None:
            self._index = tuple(dict((cache.items or {}).values()) for cache in (self._claims, self._templates))
        made, templates = self._index
        counts = (made.get((c.namespace, c.name), templates.get((c.namespace, c.template))) for c in claims)
        return sum(count[device_class] for count in counts if count)

    def on_nodes(self, device_class: str) -> Counter[str]:
        """Counts each node's devices of a class, going by the name of their driver.

        A class really selects by an expression that only the scheduler runs, but GPU drivers name their classes after
        themselves.
        """
        devices: Counter[str] = Counter()
        for node, driver, count in (self._slices.items or {}).values():
            devices[node] += count * (driver == device_class)
        return devices


def _read_template(template: Object) -> Named:
    return _key(template), _asked(template["spec"].get("spec", {}))


def _read_claim(claim: Object) -> Named:
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results")
    if results is None:
        return _key(claim), _asked(claim["spec"])
    classes = {name: way["deviceClassName"] for request in _requests(claim["spec"]) for name, way in request.items()}
    return _key(claim), Counter(classes[result["request"]] for result in results if result["request"] in classes)


def _asked(spec: Object) -> Counts:
    """Counts the devices that a claim asks for, taking the largest of any alternatives.

    A request for all of a node's devices counts as one until it is allocated.
    """
    total: Counts = Counter()
    for request in _requests(spec):
        most: Counts = Counter()
        for way in request.values():
            most |= Counter({way["deviceClassName"]: way.get("count", 1)})
        total += most
    return total


def _requests(spec: Object) -> list[dict[str, Object]]:
    """Returns each request's alternatives, by their names in an allocation. Admin access takes no device."""
    return [
        {request["name"]: request["exactly"]}
        if "exactly" in request
        else {f"{request['name']}/{way['name']}": way for way in request.get("firstAvailable", [])}
        for request in spec.get("devices", {}).get("requests", [])
        if not request.get("exactly", {}).get("adminAccess")
    ]


def _read_slice(resource: Object) -> tuple[str, str, int] | None:
    spec = resource["spec"]
    # NVIDIA's driver lists a GPU's MIG partitions beside it.
    kinds = [device.get("attributes", {}).get("type", {}).get("string", "gpu") for device in spec.get("devices") or []]
    return (spec["nodeName"], spec["driver"], sum("gpu" in kind for kind in kinds)) if spec.get("nodeName") else None


def _key(resource: Object) -> tuple[str, str]:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]
