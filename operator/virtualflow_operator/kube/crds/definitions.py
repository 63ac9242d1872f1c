"""The CustomResourceDefinitions, generated from the models. `make crds` writes them to crds/ and the chart."""

import sys
from pathlib import Path
from typing import Any

import yaml

from virtualflow_api.job import GROUP, KIND, PLURAL, TRAINER, VERSION, Job
from virtualflow_api.model import Model
from virtualflow_api.pool import POOL_KIND, POOL_PLURAL, Pool
from virtualflow_operator.kube.crds.validation_rules import GROUP_RULE, JOB_RULES, NAME_RULE, SPEC_RULES, Schema

MAX_CONTAINERS = 64  # The API server needs a bound to estimate the cost of a rule.
OPEN_OBJECT: Schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Workers", "type": "integer", "jsonPath": ".status.replicas"},
    {"name": "Step", "type": "integer", "jsonPath": ".status.step"},
    {"name": "Loss", "type": "number", "jsonPath": ".status.metrics.loss"},
    {"name": "Examples/s", "type": "number", "jsonPath": ".status.examplesPerSecond"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Engine", "type": "string", "jsonPath": ".status.engine"},
    {"name": "Devices", "type": "string", "jsonPath": ".status.devices"},
    {"name": "Pool", "type": "string", "jsonPath": ".spec.pool", "priority": 1},
    {"name": "Granted", "type": "integer", "jsonPath": ".status.grant.workers", "priority": 1},
    {"name": "Reason", "type": "string", "jsonPath": ".status.grant.reason", "priority": 1},
    {"name": "Digest", "type": "string", "jsonPath": ".status.digest", "priority": 1},
]
POOL_COLUMNS = [
    {"name": "Policy", "type": "string", "jsonPath": ".spec.policy"},
    *(
        {"name": name.title(), "type": "integer", "jsonPath": f".status.{name}"}
        for name in ("capacity", "granted", "used", "running", "queued")
    ),
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Resource", "type": "string", "jsonPath": ".spec.resource", "priority": 1},
]


def _structural(node: Schema, definitions: dict[str, Schema], defaults: bool) -> Schema:
    """Turns pydantic's JSON Schema into the subset that Kubernetes takes: no references, no unions, no null."""
    node = dict(node)
    if choices := node.pop("anyOf", None):
        (only,) = (choice for choice in choices if choice != {"type": "null"})
        node = only | node
    if reference := node.pop("$ref", None):
        node = definitions[reference.rpartition("/")[2]] | node
    node.pop("title", None)
    if not defaults or node.get("default") is None:
        node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node["properties"] = {k: _structural(v, definitions, defaults) for k, v in node["properties"].items()}
    if node.get("additionalProperties") is True:  # This is checked when a pod is made from it.
        del node["additionalProperties"]
        node |= OPEN_OBJECT
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _structural(node[key], definitions, defaults)
    return node


def _template(description: str) -> Schema:
    """Returns the schema of a pod template, with only the fields that rules read. A pod's creation checks the rest."""
    name = {"type": "string", "maxLength": 63, "description": f"`{TRAINER}` for the one that runs the script."}
    containers = {
        "type": "array",
        "description": "The containers of each worker.",
        "maxItems": MAX_CONTAINERS,
        "items": OPEN_OBJECT | {"required": ["name"], "properties": {"name": name}},
    }
    volumes = {"type": "array", "description": "The volumes of each worker.", "items": OPEN_OBJECT}
    properties = {"containers": containers, "volumes": volumes}
    pod = OPEN_OBJECT | {"description": "See `kubectl explain pod.spec`.", "properties": properties}
    return OPEN_OBJECT | {"description": description, "properties": {"spec": pod}}


def _schema(resource: type[Model], rules: list[Schema]) -> Schema:
    model = resource.model_json_schema(by_alias=True)
    return {
        "type": "object",
        "description": model["description"],
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _structural(model["properties"]["spec"], model["$defs"], defaults=True),
            # The status has no defaults, because the operator must read back exactly what it wrote.
            "status": _structural(model["properties"]["status"], model["$defs"], defaults=False),
        },
        "x-kubernetes-validations": rules,
    }


def job_schema() -> Schema:
    schema = _schema(Job, JOB_RULES)
    spec, status = schema["properties"]["spec"], schema["properties"]["status"]
    spec["properties"]["template"] = _template(spec["properties"]["template"]["description"])
    spec["x-kubernetes-validations"] = SPEC_RULES
    groups = spec["properties"]["workerGroups"]
    groups["items"]["x-kubernetes-validations"] = [GROUP_RULE]
    # The list is keyed by name, so a name given twice is refused. Server-side apply keeps its order.
    groups |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    status["properties"]["ledger"] = OPEN_OBJECT | {"description": status["properties"]["ledger"]["description"]}
    return schema


def pool_schema() -> Schema:
    schema = _schema(Pool, [NAME_RULE])
    del schema["required"]
    spec = schema["properties"]["spec"]
    spec["default"] = {}
    spec["properties"]["namespaces"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    return schema


def _render(names: Schema, scope: str, subresources: Schema, columns: list[Any], schema: Schema) -> str:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}} | subresources,
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{GROUP}"},
        "spec": {"group": GROUP, "scope": scope, "names": names, "versions": [version]},
    }
    return "# Generated from the models by `make crds`. Do not edit.\n" + yaml.safe_dump(
        crd, sort_keys=False, width=110
    )


def render() -> dict[str, str]:
    """Returns the YAML of each CRD, by its file name."""
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    job = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["vfj"]}
    pool = {"kind": POOL_KIND, "plural": POOL_PLURAL, "singular": POOL_KIND.lower(), "shortNames": ["vfp"]}
    return {
        f"{PLURAL}.yaml": _render(job, "Namespaced", {"scale": scale}, COLUMNS, job_schema()),
        f"{POOL_PLURAL}.yaml": _render(pool, "Cluster", {}, POOL_COLUMNS, pool_schema()),
    }


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for name, text in render().items():
            Path(folder, name).write_text(text)
