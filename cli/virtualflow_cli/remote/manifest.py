"""Builds the objects that `submit` creates."""

import base64
import copy
import math
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ValidationError

from virtualflow_api.job import GROUP, JOB_LABEL, KIND, MAX_LABEL, OBJECT_NAME, QUEUE_LABEL, TRAINER, VERSION, JobSpec
from virtualflow_api.workspace import ENVIRONMENT, INLINE_ARCHIVE, LOCATION, PACKAGES_ANNOTATION, WORKSPACE, Prepared
from virtualflow_cli.errors import explain
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_operator.kube.client import Object
from virtualflow_operator.kube.pods.volumes import mount_claim

CODE_VOLUME = "code"
IN_POD = ["python3", "-P", "-m", "virtualflow.workspace"]
IMAGE_USER = IMAGE_GROUP = 65532


@dataclass
class Submission:
    """What a user asks of `submit`. Its methods raise `ClusterError` for a value that cannot work."""

    name: str
    image: str | None
    """This is None until the install's default takes its place."""
    command: Sequence[str]
    virtual_nodes: int
    replicas: int = 1
    gpus: int = 0
    checkpoint: str | None = None
    """None stands for the install's default, and an empty text for no storage."""
    batch_size: int | None = None
    memory: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    env_from: Sequence[str] = ()
    queue: str | None = None
    checkpoint_every: int | None = None
    resume: str | None = None
    audit_every: int | None = None
    cpus: float | None = None
    restricted: bool = False
    package_index: str | None = None
    shared_secret: str | None = None
    """A Secret from which the install has every job take variables, where its namespace has one."""
    _token: str = field(default_factory=lambda: secrets.token_hex(3))

    def objects(self, namespace: str | None, prepared: Prepared | None = None, has_code: bool = True) -> list[Object]:
        """Returns the job, and Secrets with its variables and its code, which a viewer of jobs must not see.

        Without `has_code`, what was prepared is only packages, and the command runs where the image says.
        """
        self.check()
        metadata: Object = {"name": self.name} | ({"namespace": namespace} if namespace else {})
        pod: Object = {"containers": [self._trainer()]}
        spec: Object = {"replicas": self.replicas, "virtualNodes": self.virtual_nodes}
        if self.batch_size is not None:
            spec["globalBatchSize"] = self.batch_size
        if self.checkpoint and "://" in self.checkpoint:
            spec["checkpoint"] = {"uri": self.checkpoint}
        elif self.checkpoint:
            spec["checkpoint"], pod["securityContext"] = {"claimName": self.checkpoint}, {"fsGroup": IMAGE_GROUP}
        if self.audit_every is not None:
            spec["audit"] = {"everySteps": self.audit_every}
        for name, value in (("everySeconds", self.checkpoint_every), ("resume", self.resume)):
            if value is not None and not self.checkpoint:
                raise ClusterError("--resume and --checkpoint-every need --checkpoint.", 0)
            if value is not None:
                spec["checkpoint"][name] = value
        hidden = [self._variables(metadata, pod)] if self.env else []
        if prepared:
            hidden.insert(0, self._workspace(metadata, pod, prepared, has_code))
        if self.restricted:
            _restrict(pod)
        spec["template"] = {"spec": pod}
        if prepared and prepared.packages:
            spec["template"]["metadata"] = {"annotations": {PACKAGES_ANNOTATION: " ".join(prepared.packages)}}
        try:
            JobSpec.model_validate(spec)
        except ValidationError as error:
            raise ClusterError(explain(error), 0) from None
        if self.queue:
            metadata["labels"] = {QUEUE_LABEL: self.queue}
        return [{"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata, "spec": spec}, *hidden]

    def check(self) -> None:
        problem = None
        if len(self.name) > MAX_LABEL or not re.fullmatch(OBJECT_NAME, self.name):
            problem = f"The name is {self.name!r}. Use at most {MAX_LABEL} lower-case letters, digits and inner dashes."
        elif isinstance(self.command, str) or not self.command:
            problem = "Give the command word by word: -- python train.py, or in Python ['python', 'train.py']."
        elif self.image is not None and (not self.image or self.image != self.image.strip()):
            problem = f"The image is {self.image!r}. Give its name, with no space around it."
        elif self.gpus < 0:
            problem = f"gpus is {self.gpus}. Give the number for each worker, or 0."
        elif self.cpus is not None and not 0.001 <= self.cpus < math.inf:
            problem = f"cpus is {self.cpus}. Give the cores for each worker, such as 4 or 0.5."
        elif self.memory is not None and not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", self.memory):
            problem = f"memory is {self.memory!r}. Write it as Kubernetes does, such as 512Mi or 16Gi."
        elif self.checkpoint and "://" not in self.checkpoint and not re.fullmatch(OBJECT_NAME, self.checkpoint):
            problem = (
                f"checkpoint is {self.checkpoint!r}, and a path in the pod would be lost with it. Give the name of a "
                "PersistentVolumeClaim, or a URL such as s3://bucket/path."
            )
        if problem:
            raise ClusterError(problem, 0)

    def _trainer(self) -> Object:
        shared = [{"secretRef": {"name": self.shared_secret, "optional": True}}] if self.shared_secret else []
        fields = {
            "command": [_literally(word) for word in self.command],
            "envFrom": shared + [{"secretRef": {"name": name}} for name in self.env_from],
        }
        given = {name: value for name, value in fields.items() if value}
        return {"name": TRAINER, "image": self.image} | given | self._resources(self.gpus)

    def _resources(self, gpus: int) -> Object:
        """Returns a container's limits, which are also its requests. A quota wants them of init containers too."""
        cpu = self.cpus and f"{self.cpus:g}"
        limits = {"nvidia.com/gpu": gpus, "cpu": cpu, "memory": self.memory}
        given = {name: value for name, value in limits.items() if value}
        return {"resources": {"limits": given}} if given else {}

    def _workspace(self, metadata: Object, pod: Object, prepared: Prepared, has_code: bool) -> Object:
        """Returns the Secret that holds or names the archive, and has the pod unpack a copy, to which it may write."""
        stored, [trainer] = prepared.stored, pod["containers"]
        files = {LOCATION: stored.to_json().encode()} if stored else {INLINE_ARCHIVE: prepared.inline or b""}
        secret, workspace = self._secret(metadata, "code", files), {"name": "workspace", "mountPath": WORKSPACE}
        plain = ["python3", "-m", "tarfile", "--extract", f"/code/{INLINE_ARCHIVE}", WORKSPACE]
        unpacker = {
            "name": "code",
            "image": self.image,
            "command": [*IN_POD, "unpack", "/code", WORKSPACE] if stored or prepared.packages else plain,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": CODE_VOLUME, "mountPath": "/code"}, dict(workspace)],
        } | self._resources(gpus=0)
        source = {"name": CODE_VOLUME, "secret": {"secretName": secret["metadata"]["name"]}}
        pod |= {"initContainers": [unpacker], "volumes": [source, {"name": "workspace", "emptyDir": {}}]}
        if stored and self.checkpoint and "://" in self.checkpoint:
            unpacker |= {name: copy.deepcopy(trainer[name]) for name in ("env", "envFrom") if name in trainer}
        elif stored and self.checkpoint:
            mount_claim(pod, unpacker, self.checkpoint)
        if has_code:
            trainer |= {"workingDir": WORKSPACE, "volumeMounts": [workspace]}
        else:
            trainer["volumeMounts"] = [workspace | {"mountPath": f"{WORKSPACE}/{ENVIRONMENT}", "subPath": ENVIRONMENT}]
        if prepared.search_path:
            others = [variable for variable in trainer.get("env", []) if variable["name"] != "PATH"]
            trainer["env"] = [*others, {"name": "PATH", "value": _literally(prepared.search_path)}]
        return secret

    def _variables(self, metadata: Object, pod: Object) -> Object:
        """Returns the Secret with the variables, and has the pod read them.

        Its keys are numbers, since not every variable's name can be a key.
        """
        values = {str(index): os.fsencode(str(value)) for index, value in enumerate(self.env.values())}
        secret = self._secret(metadata, "env", values)
        pod["containers"][0]["env"] = [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret["metadata"]["name"], "key": key}}}
            for name, key in zip(self.env, values, strict=True)
        ]
        return secret

    def _secret(self, metadata: Object, purpose: str, files: Mapping[str, bytes]) -> Object:
        name = f"{self.name}-{purpose}-{self._token}"
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata | {"name": name, "labels": {JOB_LABEL: self.name}},
            "immutable": True,
            "data": {key: base64.b64encode(data).decode() for key, data in files.items()},
        }


def _restrict(pod: Object) -> None:
    """Meets the Pod Security level `restricted`, under which an image's user must be a number other than 0."""
    user = {"runAsNonRoot": True, "runAsUser": IMAGE_USER, "runAsGroup": IMAGE_GROUP}
    pod["securityContext"] = pod.get("securityContext", {}) | user | {"seccompProfile": {"type": "RuntimeDefault"}}
    for container in pod["containers"] + pod.get("initContainers", []):
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _literally(text: object) -> str:
    """Escapes a word for the kubelet, which expands $(NAME) and reads $$ as $."""
    return str(text).replace("$", "$$")
