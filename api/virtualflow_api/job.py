"""The VirtualFlowJob resource. The CRD is generated from these models, and docstrings become its descriptions."""

import copy
import hashlib
import json
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from virtualflow_api.messages import MAX_VIRTUAL_NODES, Resume
from virtualflow_api.model import Model
from virtualflow_api.status import JobStatus

GROUP = "virtualflow.dev"
VERSION = "v1alpha1"
KIND = "VirtualFlowJob"
PLURAL = "virtualflowjobs"
JOB_LABEL = f"{GROUP}/job"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
TRAINER = "trainer"
MAX_WORKER_GROUPS = 16
MAX_SECONDS = 2**31 - 1
MAX_PRIORITY = 1_000_000
MAX_LABEL = 63
OBJECT_NAME = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"


class CheckpointSpec(Model):
    """Where a job stores its checkpoints and output, and how often."""

    claim_name: str | None = Field(None, min_length=1, max_length=253)
    """The PersistentVolumeClaim that holds checkpoints and output. It must be ReadWriteMany if the job spans nodes."""
    uri: str | None = Field(None, min_length=1, max_length=1024)
    """An s3://, gs:// or az:// URL, or a path on one of the template's volumes, to use in place of claimName.
    Credentials come from the template."""
    name: str | None = Field(None, max_length=253, pattern="^[A-Za-z0-9][A-Za-z0-9._-]*$")
    """The name of the job's folder. Files go under <location>/<namespace>/<name>. The default is the job's name."""
    every_seconds: int = Field(300, ge=1, le=MAX_SECONDS)
    """The time between checkpoints. One is also written at the end, and at each resize but a large model's grow."""
    keep: int = Field(3, ge=2, le=10000)
    """How many checkpoints to keep. The newest two are always kept, and older ones thin out with age."""
    resume: Resume = "IfSame"
    """What to do with an earlier job's checkpoint under this name. IfSame resumes if the script, its modules and
    arguments, model, optimizer, data size and the options of fit match, and otherwise stops. Always resumes regardless.
    Never starts afresh."""

    @model_validator(mode="after")
    def _one_location(self) -> Self:
        if (self.claim_name is None) == (self.uri is None):
            raise ValueError("checkpoint needs one location. Set either claimName or uri.")
        return self


class AuditSpec(Model):
    """How a job's workers check each other's results."""

    every_steps: int = Field(100, ge=1, le=2**31 - 1)
    """The number of steps between audits. In an audit, one virtual node of each worker is computed again by another
    worker, and their states are compared. With 1, every node is computed twice, which doubles the work."""
    trust_passed_audits: bool = False
    """Whether to go back only to a wrong worker's last passed audit, and not to before it joined, if it repeats its
    fault every time. That loses less work, but keeps wrong results if the fault came and went before."""


class WorkerGroup(Model):
    """A kind of worker, such as one on spot nodes or on a certain type of GPU."""

    name: str = Field(max_length=MAX_LABEL, pattern=OBJECT_NAME)
    """The group's name, which shows in the status and in the label virtualflow.dev/worker-group."""
    min_replicas: int = Field(0, ge=0, le=MAX_VIRTUAL_NODES)
    """The fewest workers that the group should have. Every group gets its minimum before any gets more."""
    max_replicas: int = Field(MAX_VIRTUAL_NODES, ge=0, le=MAX_VIRTUAL_NODES)
    """The most workers that the group gets."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Node labels that are added to the template's nodeSelector."""
    tolerations: list[dict[str, Any]] = Field(default_factory=list)
    """Tolerations that are added to those of the template."""
    resources: dict[str, Any] | None = None
    """Resources that replace those of the trainer container."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"worker group {self.name} has minReplicas {self.min_replicas}, but maxReplicas {self.max_replicas}. "
                "Lower minReplicas or raise maxReplicas."
            )
        return self


class JobSpec(Model):
    """What a job runs, and on how many workers."""

    replicas: int = Field(1, ge=1)
    """How many workers to run, from 1 to virtualNodes. You can change it at any time, and the result stays the same. In
    a pool, it is the most that the job is granted."""
    virtual_nodes: int = Field(ge=1, le=MAX_VIRTUAL_NODES)
    """How many slices each batch is cut into, which is also the most workers that the job can use. It cannot be
    changed."""
    global_batch_size: int | None = Field(None, ge=1, le=2**31 - 1)
    """The number of examples in one step, over all workers. The default is the script's batch_size. It cannot be
    changed."""
    checkpoint: CheckpointSpec | None = None
    """Where checkpoints and vf.output_dir() are stored. Without it, a job that loses every worker starts over."""
    keep_results: bool = True
    """Whether a job with no checkpoint location hands its last checkpoint and vf.output_dir() to a small pod before it
    succeeds. That pod keeps them until the job is deleted. Otherwise they are lost with the workers."""
    template: dict[str, Any]
    """The pod template of the workers. The container named `trainer`, or the only one, runs the script."""
    worker_groups: list[WorkerGroup] | None = Field(None, max_length=MAX_WORKER_GROUPS)
    """The kinds of worker, the most wanted first. Each group gets its minReplicas, and the rest of replicas fills the
    groups in order."""
    schedule_timeout_seconds: int = Field(60, ge=1, le=MAX_SECONDS)
    """A worker group whose pods find no node for this long is passed over, until one of them does. An audit waits just
    as long for a node for a third worker."""
    suspend: bool = False
    """While this is true, the job is checkpointed and has no pods."""
    backoff_limit: int = Field(6, ge=0, le=2**31 - 1)
    """How many times in a row the job survives crashes without progress, or running out of memory. Workers that
    crash together count once. Evictions, lost or rebooted nodes and scale-downs do not count."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=MAX_SECONDS)
    """The job fails if it runs for longer than this since it was started or last resumed. Time in which all its
    workers wait for Kueue, another scheduling gate or a pool does not count."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=MAX_SECONDS)
    """The job is deleted this long after it ends. Its checkpoints stay."""
    silence_seconds: int = Field(15, ge=2, le=MAX_SECONDS)
    """A worker that shows no sign of life for this long is replaced."""
    step_deadline_seconds: int = Field(1800, ge=1, le=MAX_SECONDS)
    """A worker that spends longer than this on its share of one step is replaced, and counts as a crash."""
    progress_deadline_seconds: int = Field(86400, ge=1, le=MAX_SECONDS)
    """The job fails if its workers run for this long without a step or the end of a vf call. Waiting for pods does not
    count. The condition NoProgress says where they are, after 300 s or half of this."""
    encrypted: bool | None = None
    """Whether to avoid NCCL between pods, since it cannot be encrypted. VirtualFlow's own connections always are. With
    true, pods never use NCCL, and with false they always may. If it is unset and the chart sets no default, they use
    NCCL only once the job's NetworkPolicy is seen to be enforced. It cannot be changed."""
    audit: AuditSpec | None = None
    """Makes the workers check each other. One that computes wrongly is dropped, and its work is undone. It cannot be
    changed."""
    pool: str | None = Field(None, max_length=MAX_LABEL, pattern=OBJECT_NAME)
    """The VirtualFlowPool that decides how many workers the job gets. It cannot be changed."""
    min_replicas: int = Field(1, ge=1, le=MAX_VIRTUAL_NODES)
    """In a pool, the job gets at least this many workers, or waits. Kueue admits this many together."""
    priority: int = Field(1, ge=1, le=MAX_PRIORITY)
    """The job's weight in its pool. Higher is more important."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pool and self.min_replicas > self.replicas:
            raise ValueError(
                f"minReplicas is {self.min_replicas}, but replicas is {self.replicas}. "
                "Lower minReplicas or raise replicas."
            )
        if self.replicas > self.virtual_nodes:
            raise ValueError(
                f"replicas is {self.replicas}, but the job has {self.virtual_nodes} virtual nodes and each worker "
                f"needs one. Use {self.virtual_nodes} replicas or fewer."
            )
        if self.global_batch_size is not None and self.global_batch_size < self.virtual_nodes:
            raise ValueError(
                f"globalBatchSize is {self.global_batch_size}, but each of the {self.virtual_nodes} virtual nodes "
                "needs an example. Raise globalBatchSize or lower virtualNodes."
            )
        if groups := self.worker_groups:
            if len({group.name for group in groups}) < len(groups):
                raise ValueError("two workerGroups have the same name. Rename one.")
            if self.replicas > (most := sum(group.max_replicas for group in groups)):
                raise ValueError(
                    f"replicas is {self.replicas}, but the workerGroups allow {most} together. "
                    "Use that many or fewer, or raise a group's maxReplicas."
                )
        trainer_container(self.template)
        return self

    @property
    def template_hash(self) -> str:
        """A hash of everything that a worker's pod is made from."""
        # The hash is stored with pods, so this dump must stay by field name and not by alias.
        kinds = [group.model_dump(exclude={"min_replicas", "max_replicas"}) for group in self.worker_groups or []]
        text = json.dumps([self.template, kinds] if kinds else self.template, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def template_for(self, name: str | None) -> dict[str, Any]:
        """Returns a copy of the template, with the changes that the named worker group makes."""
        template = copy.deepcopy(self.template)
        if group := next((group for group in self.worker_groups or [] if group.name == name), None):
            pod = template["spec"]
            if group.node_selector:
                pod["nodeSelector"] = (pod.get("nodeSelector") or {}) | group.node_selector
            if group.tolerations:
                pod["tolerations"] = (pod.get("tolerations") or []) + group.tolerations
            if group.resources is not None:
                trainer_container(template)["resources"] = group.resources
        return template

    @property
    def kinds_of_worker(self) -> list[WorkerGroup]:
        """The worker groups. A job that lists none has a single group with no name."""
        return self.worker_groups or [_ANY_WORKER]

    def may_run_on(self, group: WorkerGroup, label: str, value: str) -> bool:
        """Returns whether the group's node selector allows nodes on which `label` has this value."""
        given = self.template["spec"].get("nodeSelector")
        return bool(((given if isinstance(given, dict) else {}) | group.node_selector).get(label, value) == value)


_ANY_WORKER = WorkerGroup.model_construct(name="")


def trainer_container(template: dict[str, Any]) -> dict[str, Any]:
    """Returns the container of a pod template that runs the script: the object itself, not a copy."""
    spec = template.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    if isinstance(containers, list):
        for container in containers:
            if isinstance(container, dict) and (len(containers) == 1 or container.get("name") == TRAINER):
                return container
    raise ValueError(
        f"template.spec.containers has no trainer. Give it one container, or name the one that trains '{TRAINER}'."
    )


class Metadata(Model):
    """The parts of a Kubernetes object's metadata that VirtualFlow reads."""

    name: str
    namespace: str = "default"
    uid: str = ""
    labels: dict[str, str] | None = None
    generation: int = 1
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Job(Model):
    """An elastic training job. Resize it or kill its workers, and it ends with the same weights."""

    api_version: Literal["virtualflow.dev/v1alpha1"] = "virtualflow.dev/v1alpha1"
    kind: Literal["VirtualFlowJob"] = "VirtualFlowJob"
    metadata: Metadata
    spec: JobSpec
    """What to run, and on how many workers."""
    status: JobStatus = Field(default_factory=JobStatus)
    """What the job is doing."""

    @property
    def queue(self) -> str | None:
        """The LocalQueue in which Kueue admits the job's workers, if there is one."""
        return (self.metadata.labels or {}).get(QUEUE_LABEL) or None

    def worker_name(self, worker: int) -> str:
        return f"{self.metadata.name}-{worker}"
