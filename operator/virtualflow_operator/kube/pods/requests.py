"""What a pod takes of a node's resources."""

from collections import Counter
from functools import lru_cache
from typing import cast

from kubernetes.utils.quantity import parse_quantity

from virtualflow_operator.kube.client import Object

Amounts = dict[str, float]


def amounts(quantities: Object | None) -> Amounts:
    return {name: _parse(quantity) for name, quantity in (quantities or {}).items()}


def pod_requests(spec: Object) -> Amounts:
    """Returns a pod's requests as the scheduler counts them.

    Init containers run one at a time, each beside the sidecars that were started before it.
    """
    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
        else:
            starting |= sidecars + _requests(container)
    total = sum(map(_requests, spec["containers"]), sidecars) | starting
    return dict(total) | amounts((spec.get("resources") or {}).get("requests"))


def _requests(container: Object) -> Counter[str]:
    resources = container.get("resources") or {}
    # A request that is left out is taken from the limit.
    return Counter(cast(dict[str, int], amounts(resources.get("limits")) | amounts(resources.get("requests"))))


@lru_cache(maxsize=1024)
def _parse(quantity: str | float) -> float:
    return float(parse_quantity(quantity))
