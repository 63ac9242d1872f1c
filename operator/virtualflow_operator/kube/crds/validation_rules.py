"""The CEL rules by which the API server refuses an invalid job or pool."""

from typing import Any

from virtualflow_api.job import MAX_LABEL, TRAINER

Schema = dict[str, Any]


def _rule(field: str, rule: str, message: str, *values: str) -> Schema:
    """`message` is a format string for `values`, which are CEL expressions."""
    text = {"messageExpression": f'"{message}".format([{", ".join(values)}])'} if values else {"message": message}
    return {"rule": rule, **text, **({"fieldPath": f".{field}"} if field else {})}


def _immutable(field: str, why: str) -> Schema:
    # The rule is on the spec, because one on the field itself does not run when the field is added or removed.
    new, old = (f"{root}.?{field.replace('.', '.?')}.hasValue()" for root in ("self", "oldSelf"))
    return _rule(
        field,
        f"{new} ? {old} && self.{field} == oldSelf.{field} : !{old}",
        f"{field} cannot be changed, added or removed, because {why}. Restore it, or create a new job.",
    )


GROUPS_ALLOW = "self.workerGroups.map(g, g.maxReplicas).sum()"
GROUP_RULE = _rule(
    "minReplicas",
    "self.minReplicas <= self.maxReplicas",
    "minReplicas is %d, but maxReplicas is %d. Lower minReplicas or raise maxReplicas.",
    "self.minReplicas",
    "self.maxReplicas",
)

SPEC_RULES = [
    _rule(
        "replicas",
        "self.replicas <= self.virtualNodes",
        "replicas is %d, but the job has %d virtual nodes and each worker needs one. Scale to %d or fewer.",
        "self.replicas",
        "self.virtualNodes",
        "self.virtualNodes",
    ),
    _rule("replicas", "self.replicas >= 1", "replicas must be 1 or more. To free every pod, set suspend to true."),
    _rule(
        "globalBatchSize",
        "!has(self.globalBatchSize) || self.globalBatchSize >= self.virtualNodes",
        "globalBatchSize is %d, but each of the %d virtual nodes needs an example. "
        "Raise globalBatchSize or lower virtualNodes.",
        "self.globalBatchSize",
        "self.virtualNodes",
    ),
    _rule(
        "checkpoint",
        "!has(self.checkpoint) || has(self.checkpoint.claimName) != has(self.checkpoint.uri)",
        "checkpoint needs one location. Set either claimName or uri.",
    ),
    _rule(
        "template",
        "has(self.template.spec) && has(self.template.spec.containers) && (size(self.template.spec.containers) == 1"
        f" || self.template.spec.containers.exists(c, c.name == '{TRAINER}'))",
        f"template.spec.containers has no trainer. Give it one container, or name the one that trains '{TRAINER}'.",
    ),
    _rule(
        "minReplicas",
        "!has(self.pool) || self.minReplicas <= self.replicas",
        "minReplicas is %d, but replicas is %d. Lower minReplicas or raise replicas.",
        "self.minReplicas",
        "self.replicas",
    ),
    _rule(
        "replicas",
        f"!has(self.workerGroups) || size(self.workerGroups) == 0 || self.replicas <= {GROUPS_ALLOW}",
        "replicas is %d, but the workerGroups allow %d together. Scale to that or fewer, or raise a maxReplicas.",
        "self.replicas",
        GROUPS_ALLOW,
    ),
    _immutable("pool", "the job's pods are counted there"),
    _immutable("virtualNodes", "the weights depend on it"),
    _immutable("globalBatchSize", "the weights depend on it"),
    _immutable("encrypted", "all workers must use one engine"),
    _immutable("audit", "all workers must audit the same steps"),
    *(_immutable(f"checkpoint.{field}", "all workers must use one folder") for field in ("claimName", "uri", "name")),
]

NAME_RULE = _rule(
    "",
    f"size(self.metadata.name) <= {MAX_LABEL}",
    f"metadata.name is too long to label pods with. Shorten it to {MAX_LABEL} characters or fewer.",
)

JOB_RULES = [
    NAME_RULE,
    # This rule applies only to a new job. Whether a mount covers the path is checked when a pod is made.
    _rule(
        "spec.checkpoint.uri",
        "oldSelf.hasValue() || !self.spec.?checkpoint.?uri.hasValue() || self.spec.checkpoint.uri.contains('://')"
        " || self.spec.template.?spec.?volumes.hasValue()",
        "checkpoint.uri has no scheme, so it is a folder in the pod, and checkpoints would be lost with it. "
        "Use checkpoint.claimName, or a URL such as s3://bucket/path.",
    )
    | {"optionalOldSelf": True},
    _rule(
        "spec.suspend",
        "!self.spec.suspend || oldSelf.spec.suspend || has(self.spec.checkpoint)"
        " || !oldSelf.?status.?startTime.hasValue()",
        "suspend would lose all progress, because the job has started and has no checkpoint location. "
        "Scale it to 1 instead, or create a new job with spec.checkpoint.",
    ),
]
