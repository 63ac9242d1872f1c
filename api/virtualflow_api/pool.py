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
    """A namespace that may use a pool."""

    name: str = Field(max_length=MAX_LABEL, pattern=OBJECT_NAME)
    """The name of the namespace."""
    max_priority: int | None = Field(None, ge=1, le=MAX_PRIORITY)
    """The highest priority for this namespace's jobs. It replaces the pool's maxPriority."""


class PoolSpec(Model):
    """What a pool shares, among whom, and by which policy."""

    resource: str = Field("nvidia.com/gpu", min_length=1, max_length=317)
    """The resource that is shared. A worker takes as many units of it as its pod requests, rounded up."""
    device_class: str | None = Field(None, max_length=253, pattern=OBJECT_NAME)
    """Devices of this DeviceClass, claimed through DRA, count as units too. For nvidia.com/gpu the default is
    gpu.nvidia.com."""
    capacity: int | None = Field(None, ge=0, le=2**31 - 1)
    """How many units the pool has. The default is what the ready nodes that match nodeSelector have, less what other
    pods hold."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of the pool's nodes. New workers get this selector too. The default is all nodes."""
    namespaces: list[Tenant] | None = Field(None, max_length=1000)
    """The namespaces whose jobs may use the pool. The default is all namespaces."""
    max_priority: int | None = Field(None, ge=1, le=MAX_PRIORITY)
    """The highest priority in the pool. A job that names a higher one gets this one."""
    policy: PolicyName = "efficient"
    """How the pool is shared. `efficient` puts each unit where it shortens completion most. `fair` shares in proportion
    to priority. `priority` starts whole jobs in order, and resizes none."""
    grow_seconds: int = Field(GROW_SECONDS, ge=0, le=86400)
    """How long a new worker takes to begin training. The `efficient` policy counts it as the cost of a resize."""
    type_label: str = Field("nvidia.com/gpu.product", min_length=1, max_length=317)
    """The node label that names a GPU's type. If the pool's nodes have several types, the `efficient` policy chooses
    each job's."""
    type_speeds: dict[str, Annotated[float, Field(ge=1e-6, le=1e6)]] = Field(default_factory=dict)
    """The relative speed of each type of GPU, which is used until a job has measured its own. The default is 1."""
    mix_types: bool = True
    """Whether one job may have several types of GPU at once."""

    @property
    def claimed_class(self) -> str | None:
        return self.device_class or ("gpu.nvidia.com" if self.resource == "nvidia.com/gpu" else None)


class PoolStatus(Model):
    """How much of a pool is in use."""

    observed_generation: int = 0
    """The generation of the spec that this status reflects."""
    capacity: int = 0
    """The number of units that the pool has now."""
    types: dict[str, int] | None = None
    """The number of units of each type of GPU, if there are several types."""
    granted: int = 0
    """The number of units that are granted to jobs."""
    used: int = 0
    """The number of units that workers' pods hold, including pods that are starting or leaving."""
    running: int = 0
    """The number of jobs that are granted at least one worker."""
    queued: int = 0
    """The number of jobs that wait for a grant."""


class Pool(Model):
    """GPUs, or another resource, that VirtualFlowJobs share. A job joins with spec.pool."""

    api_version: Literal["virtualflow.dev/v1alpha1"] = "virtualflow.dev/v1alpha1"
    kind: Literal["VirtualFlowPool"] = "VirtualFlowPool"
    metadata: Metadata
    spec: PoolSpec = Field(default_factory=PoolSpec)
    """What is shared, among whom, and how."""
    status: PoolStatus | None = None
    """How much of the pool is in use."""
