"""The steps of `submit`, from what a user asks for to a job that can start."""

import contextlib
import dataclasses
import itertools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_api.workspace import MAX_INLINE_BYTES, Prepared
from virtualflow_cli import frameworks
from virtualflow_cli.remote import workspace
from virtualflow_cli.remote.admission import fit_to_namespace
from virtualflow_cli.remote.code import Code, collect, script_of
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.defaults import apply_defaults
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.lifecycle import PREPARING_LABEL
from virtualflow_cli.remote.manifest import Submission
from virtualflow_operator.kube.client import JOBS, SECRETS, VOLUME_CLAIMS, Object
from virtualflow_operator.kube.ownership import owner_of

RESUME_SECONDS = 10

Tell = Callable[[str], None]
Place = str | os.PathLike[str]


class Plan(NamedTuple):
    """What is known of a job before the cluster has been asked anything."""

    submission: Submission
    code: Code | None
    framework: str
    is_named: bool
    """Whether the user chose the name. Otherwise a number is added to it if it is taken."""


def plan(
    name: str | None, code: Place | None, requirements: Place | None, framework: str | None, **fields: Any
) -> Plan:
    """Checks the arguments of `submit` and packs the code. `fields` are those of `Submission`."""
    submission = Submission(name=_name_for(fields["command"]) if name is None else name, **fields)
    submission.check()
    if name is None and submission.resume not in (None, "Never"):
        raise ClusterError("--resume needs --name, which says whose checkpoint to go on from.", 0)
    if framework not in (None, *(each.module for each in frameworks.FRAMEWORKS)):
        raise ClusterError(f"framework is {framework!r}. Give 'tensorflow' or 'torch'.", 0)
    folder = None if code is None else Path(code)
    packed = collect(folder, requirements, submission.command, has_image=submission.image is not None)
    framework = framework or (packed.framework if packed else frameworks.TENSORFLOW.module)
    return Plan(submission, packed, framework, is_named=name is not None)


def preview(planned: Plan, cluster: tuple[str | None, str | None, str | None], warn: Tell) -> list[Object]:
    """Returns the objects of a dry run. It asks the cluster only for an image, and then for its other defaults too."""
    submission, code = planned.submission, planned.code
    if submission.image is None:
        submission = _complete(ApiServer(*cluster), planned)
    fits = code is not None and bool(code.files) and len(code.archive) <= MAX_INLINE_BYTES
    if code and code.needs_a_pod:
        lacking = ["the packages"] * bool(code.requirements) + ["the code"] * (bool(code.files) and not fits)
        warn(f"This manifest lacks {' and '.join(lacking)}, which a pod prepares when the job is really submitted.")
    return submission.objects(cluster[0], Prepared(inline=code.archive) if code and fits else None)


def create(connection: ApiServer, planned: Plan, say: Tell, warn: Tell) -> JobReader:
    """Creates the job first, so that it owns all the rest. If a later step fails, it is deleted again.

    While a pod prepares its code and packages, the job is suspended.
    """
    submission, code = fit_to_namespace(connection, _complete(connection, planned)), planned.code
    if submission.checkpoint and "://" not in submission.checkpoint:
        _require_claim(connection, submission.checkpoint, is_default=planned.submission.checkpoint is None)
    as_it_is = Prepared(inline=code.archive) if code and not code.needs_a_pod else None
    is_held = bool(code and code.needs_a_pod)
    submission, job, secrets = _create_job(connection, submission, as_it_is, planned.is_named, is_held)
    reader = JobReader(connection, job.metadata.name, job.metadata.uid)
    try:
        _create_secrets(connection, job, secrets)
        if code and is_held:
            say("Installing the requirements in a pod." if code.requirements else "Sending the code to a pod.")
            prepared = workspace.prepare(connection, job, code, submission.package_index, warn)
            for warning in prepared.warnings:
                warn(warning)
            final, secret, *_ = submission.objects(connection.namespace, prepared, has_code=bool(code.files))
            _create_secrets(connection, job, [secret])
            spec = {"template": final["spec"]["template"], "suspend": False}
            metadata = {"uid": reader.uid, "labels": {PREPARING_LABEL: None}}
            connection.request("PATCH", reader.path, {"metadata": metadata, "spec": spec})
    except BaseException:
        with contextlib.suppress(ClusterError):
            connection.request("DELETE", reader.path, {"preconditions": {"uid": reader.uid}})
        raise
    deadline = time.monotonic() + RESUME_SECONDS
    while reader.read().status.phase == Phase.SUSPENDED and time.monotonic() < deadline:
        time.sleep(0.2)
    return reader


def _complete(connection: ApiServer, planned: Plan) -> Submission:
    submission = apply_defaults(connection, planned.submission, planned.framework)
    if submission.checkpoint and not planned.is_named:
        # An earlier job that got this name may have been anyone's, and of any script.
        return dataclasses.replace(submission, resume="Never")
    return submission


def _name_for(command: Any) -> str:
    words = re.findall("[a-z0-9]+", PurePosixPath(script_of(command)).stem.lower())
    return "-".join(words)[:40].rstrip("-") or "job"


def _create_job(
    connection: ApiServer, submission: Submission, prepared: Prepared | None, is_named: bool, suspend: bool
) -> tuple[Submission, Job, list[Object]]:
    """Returns the submission under the name that it got, the stored job, and the Secrets that it still needs."""
    first, namespace = submission.name, connection.namespace
    for number in itertools.count(2):
        job, *secrets = submission.objects(namespace, prepared)
        job["spec"]["suspend"] = suspend
        if suspend:
            job["metadata"].setdefault("labels", {})[PREPARING_LABEL] = "true"
        try:
            stored = connection.request("POST", connection.path(JOBS), job)
            break
        except ClusterError as error:
            if error.code != 409:
                raise
        if is_named:
            cure = f"Choose another name, or delete it: virtualflow delete vfj/{first} -n {namespace}"
            raise ClusterError(f"There is already a job {first} in the namespace {namespace}. {cure}", 409)
        submission = dataclasses.replace(submission, name=f"{first}-{number}")
    return submission, Job.model_validate(stored), secrets


def _create_secrets(connection: ApiServer, job: Job, secrets: list[Object]) -> None:
    for secret in secrets:
        secret["metadata"]["ownerReferences"] = [owner_of(job.metadata.name, job.metadata.uid)]
        connection.request("POST", connection.path(SECRETS), secret)


def _require_claim(connection: ApiServer, name: str, is_default: bool) -> None:
    try:
        connection.request("GET", connection.path(VOLUME_CLAIMS, name))
    except ClusterError as error:
        if error.code == 404:
            fact = f"There is no PersistentVolumeClaim {name} in the namespace {connection.namespace}"
            whose = ", though that is the install's default storage" * is_default
            cure = "Create it, or give --checkpoint a URL such as s3://bucket/path, or '' for no storage."
            raise ClusterError(f"{fact}{whose}. {cure}", 404) from None
