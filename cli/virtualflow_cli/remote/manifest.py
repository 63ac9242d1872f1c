"""Builds the objects that `submit` creates."""

import base64
import difflib
import math
import os
import posixpath
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from virtualflow_api.job import GROUP, JOB_LABEL, KIND, MAX_LABEL, OBJECT_NAME, QUEUE_LABEL, TRAINER, VERSION, JobSpec
from virtualflow_cli.errors import explain
from virtualflow_cli.remote import code_archive
from virtualflow_cli.remote.connection import ClusterError
from virtualflow_operator.kube.client import Object

WORKSPACE = "/workspace"
ARCHIVE = "code.tar.gz"
IMAGE_USER = IMAGE_GROUP = 65532


@dataclass
class Submission:
    """What a user asks of `submit`. Its methods raise `ClusterError` for a value that cannot work."""

    name: str
    image: str
    command: Sequence[str]
    virtual_nodes: int
    replicas: int = 1
    gpus: int = 0
    checkpoint: str | None = None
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

    def pack(self, code: Path | None) -> bytes | None:
        """Returns the folder as an archive, after checking that it holds the script that the command names."""
        if code is None:
            return None
        archive, files = code_archive.pack(code)
        program, script, *_ = *map(str, self.command), "", ""
        is_sent = script.startswith("/") or posixpath.normpath(script) in files
        if program.startswith("python") and script.endswith(".py") and not is_sent:
            likely = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(script, files, 1))
            raise ClusterError(f"The command runs in {code}, where {script} is missing or ignored.{likely}", 0)
        return archive

    def objects(self, namespace: str | None, archive: bytes | None) -> list[Object]:
        """Returns the job, and Secrets with its code and variables, which a viewer of jobs must not see."""
        self._check()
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
        hidden = [] if archive is None else [self._code(metadata, pod, archive)]
        hidden += [self._variables(metadata, pod)] if self.env else []
        if self.restricted:
            _restrict(pod)
        spec["template"] = {"spec": pod}
        try:
            JobSpec.model_validate(spec)
        except ValidationError as error:
            raise ClusterError(explain(error), 0) from None
        if self.queue:
            metadata["labels"] = {QUEUE_LABEL: self.queue}
        return [{"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata, "spec": spec}, *hidden]

    def _check(self) -> None:
        problem = None
        if len(self.name) > MAX_LABEL or not re.fullmatch(OBJECT_NAME, self.name):
            problem = f"The name is {self.name!r}. Use at most {MAX_LABEL} lower-case letters, digits and inner dashes."
        elif isinstance(self.command, str) or not self.command:
            problem = "Give the command word by word: -- python train.py, or in Python ['python', 'train.py']."
        elif not self.image or self.image != self.image.strip():
            problem = f"The image is {self.image!r}. Give its name, with no space around it."
        elif self.gpus < 0:
            problem = f"gpus is {self.gpus}. Give the number for each worker, or 0."
        elif self.cpus is not None and not 0.001 <= self.cpus < math.inf:
            problem = f"cpus is {self.cpus}. Give the cores for each worker, such as 4 or 0.5."
        elif self.memory is not None and not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", self.memory):
            problem = f"memory is {self.memory!r}. Write it as Kubernetes does, such as 512Mi or 16Gi."
        elif (
            self.checkpoint is not None
            and "://" not in self.checkpoint
            and not re.fullmatch(OBJECT_NAME, self.checkpoint)
        ):
            problem = (
                f"checkpoint is {self.checkpoint!r}, and a path in the pod would be lost with it. Give the name of a "
                "PersistentVolumeClaim, or a URL such as s3://bucket/path."
            )
        if problem:
            raise ClusterError(problem, 0)

    def _trainer(self) -> Object:
        fields = {
            "command": [_literally(word) for word in self.command],
            "envFrom": [{"secretRef": {"name": name}} for name in self.env_from],
        }
        given = {name: value for name, value in fields.items() if value}
        return {"name": TRAINER, "image": self.image} | given | self._resources(self.gpus)

    def _resources(self, gpus: int) -> Object:
        """Returns a container's limits, which are also its requests. A quota wants them of init containers too."""
        cpu = self.cpus and f"{self.cpus:g}"
        limits = {"nvidia.com/gpu": gpus, "cpu": cpu, "memory": self.memory}
        given = {name: value for name, value in limits.items() if value}
        return {"resources": {"limits": given}} if given else {}

    def _code(self, metadata: Object, pod: Object, archive: bytes) -> Object:
        """Returns the Secret with the code, and has the pod unpack a copy of it, to which the script may write."""
        secret = self._secret(metadata, "code", {ARCHIVE: archive})
        name, workspace = secret["metadata"]["name"], {"name": "workspace", "mountPath": WORKSPACE}
        pod["containers"][0] |= {"workingDir": WORKSPACE, "volumeMounts": [workspace]}
        pod["initContainers"] = [
            {
                "name": "code",
                "image": self.image,
                "command": ["python3", "-m", "tarfile", "--extract", f"/code/{ARCHIVE}", WORKSPACE],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{"name": "code", "mountPath": "/code"}, dict(workspace)],
            }
            | self._resources(gpus=0)
        ]
        pod["volumes"] = [{"name": "code", "secret": {"secretName": name}}, {"name": "workspace", "emptyDir": {}}]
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
        name = f"{self.name}-{purpose}-{secrets.token_hex(3)}"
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
