"""The VirtualFlowPool resource. The CRD is generated from these models, and docstrings become its descriptions."""

from typing import Annotated, Literal

from pydantic import Field

from virtualflow_api.job import GROUP, MAX_LABEL, MAX_PRIORITY, OBJECT_NAME, Metadata
from virtualflow_api.model import Model

POOL_KIND = "VirtualFlowPool"
POOL_PLURAL = "virtualflowpools"
POOL_LABEL = f"{GROUP}/pool"
GROW_SECONDS = 10

PolicyName = Literal["efficient", "fair", "priority"]


class Tenant(Model):
    name: str = Field(max_length=MAX_LABEL, pattern=OBJECT_NAME)
    """The namespace."""
    max_priority: int | None = Field(None, ge=1, le=MAX_PRIORITY)
    """Its highest priority, in place of the pool's."""


class PoolSpec(Model):
    resource: str = Field("nvidia.com/gpu", min_length=1, max_length=317)
    """What is shared. A worker takes as many units of it as its pod requests, rounded up."""
    device_class: str | None = Field(None, max_length=253, pattern=OBJECT_NAME)
    """Devices of this DeviceClass, claimed through DRA, are units too. For nvidia.com/gpu the default is
    gpu.nvidia.com."""
    capacity: int | None = Field(None, ge=0, le=2**31 - 1)
    """How many units there are. Without it: what the ready nodes under nodeSelector have, less what other pods hold."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of the pool's nodes. New workers get it too. The default is all nodes."""
    namespaces: list[Tenant] | None = Field(None, max_length=1000)
    """The namespaces whose jobs may use the pool. Without it, all may."""
    max_priority: int | None = Field(None, ge=1, le=MAX_PRIORITY)
    """A job that names a higher priority gets this one."""
    policy: PolicyName = "efficient"
    """efficient puts each unit where it shortens completion most. fair shares by priority. priority resizes nobody."""
    grow_seconds: int = Field(GROW_SECONDS, ge=0, le=86400)
    """How long a new worker takes to begin training. efficient counts it as the cost of a resize."""
    type_label: str = Field("nvidia.com/gpu.product", min_length=1, max_length=317)
    """The node label that names a GPU's type. Where the pool's nodes have several, efficient chooses each job's."""
    type_speeds: dict[str, Annotated[float, Field(ge=1e-6, le=1e6)]] = Field(default_factory=dict)
    """How fast each type is against the others, until a job has measured that for itself. The default is 1."""
    mix_types: bool = True
    """Whether one job may have several types at once."""

    @property
    def claimed_class(self) -> str | None:
        return self.device_class or ("gpu.nvidia.com" if self.resource == "nvidia.com/gpu" else None)


class PoolStatus(Model):
    observed_generation: int = 0
    """The generation of the spec that this status answers."""
    capacity: int = 0
    """Units that the pool has now."""
    types: dict[str, int] | None = None
    """Those units by their type, if there are several."""
    granted: int = 0
    """Units granted to jobs."""
    used: int = 0
    """Units held by workers' pods, among them those that are starting or leaving."""
    running: int = 0
    """Jobs with a grant."""
    queued: int = 0
    """Jobs that wait for one."""


class Pool(Model):
    """GPUs, or another resource, that VirtualFlowJobs share. A job joins with spec.pool."""

    api_version: Literal["virtualflow.dev/v1alpha1"] = "virtualflow.dev/v1alpha1"
    kind: Literal["VirtualFlowPool"] = "VirtualFlowPool"
    metadata: Metadata
    spec: PoolSpec = Field(default_factory=PoolSpec)
    """What is shared, among whom, and how."""
    status: PoolStatus | None = None
    """How much of it is in use."""
