"""Replays a step of a cluster's job on this machine, with the job's code, packages and variables."""

import base64
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from virtualflow.core.protocol.replay_messages import Findings
from virtualflow.core.storage.folder import Folder
from virtualflow_api.job import JOB_LABEL, Job, trainer_container
from virtualflow_api.workspace import ENVIRONMENT, WORKSPACE, packages_of
from virtualflow_cli import replaying
from virtualflow_cli.errors import UserError
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.fetched_run import FetchedRun
from virtualflow_cli.remote.job_reader import JobReader
from virtualflow_cli.remote.pod_files import stored_files
from virtualflow_cli.remote.storage_pod import NoResults, Warn
from virtualflow_cli.remote.workspace import fetch_workspace
from virtualflow_cli.stored_run import StoredRun
from virtualflow_operator.kube.client import SECRETS, Object

OF_THE_POD = ("PATH", "HOME", "LD_LIBRARY_PATH")
"""These variables describe the image, so this machine's own values stay."""


def replay_remote(reader: JobReader, step: int, script: Sequence[str], save: Path | None, warn: Warn) -> Findings:
    """Without `script`, it runs the job's own command in the code that was submitted."""
    connection, job = reader.connection, reader.read()
    trainer = trainer_container(job.spec.template)
    replaying.check_arguments(step, save)
    if not (script or trainer.get("workingDir") == WORKSPACE):
        raise _lacks_code(job)
    with tempfile.TemporaryDirectory(prefix="virtualflow-replay-") as top:
        stored, code, scratch = (Path(top, name) for name in ("stored", "code", "scratch"))
        scratch.mkdir()
        try:
            with stored_files(connection, job, warn) as source:
                (run := FetchedRun(Folder(str(stored)), None, job, lambda: nullcontext(source))).fetch("steps/")
                request = replaying.plan(run, step, save, scratch)
        except NoResults:
            warn("The job has no checkpoint location, so there is no record of its steps to compare the replay with.")
            request = replaying.plan(StoredRun(Folder(str(stored)), None, job), step, save, scratch)
        if (not script or packages_of(job)) and not fetch_workspace(connection, job, code, warn) and not script:
            raise _lacks_code(job)
        container: Object = {name: _within(code, trainer.get(name) or []) for name in ("command", "args")}
        container["env"] = _variables(connection, job, code, warn)
        packages = _packages(packages_of(job), code, Path(top, "packages"), warn)
        return replaying.run_script(request, container, str(code), script, packages)


def _lacks_code(job: Job) -> UserError:
    return UserError(
        f"vfj/{job.metadata.name} was submitted without code. Say how to run its script: -- python train.py"
    )


def _within(code: Path, words: list[str]) -> list[str]:
    """Returns the words with each path in the pod's copy of the code leading to this machine's."""
    return [re.sub(rf"(?<![\w./-]){WORKSPACE}(?![\w.-])", lambda _: str(code), word) for word in words]


def _variables(connection: ApiServer, job: Job, code: Path, warn: Warn) -> list[Object]:
    """Returns the template's variables with their values. Of Secrets, it takes only the one that has `--env`."""
    trainer, found, missing = trainer_container(job.spec.template), [], []
    for variable in trainer.get("env") or []:
        name, source = variable["name"], variable.get("valueFrom")
        value = _submitted_value(connection, job, source) if source else variable.get("value") or ""
        if value is None and name not in os.environ:
            missing.append(name)
        elif value is not None and name not in OF_THE_POD:
            found.append({"name": name, "value": _within(code, [value])[0]})
    references = (each.get("secretRef") or each.get("configMapRef") or {} for each in trainer.get("envFrom") or [])
    missing += [f"those of {each.get('name')}" for each in references if not each.get("optional")]
    if missing:
        warn(f"The job takes variables from the cluster. Set them here if the script needs them: {', '.join(missing)}.")
    return found


def _submitted_value(connection: ApiServer, job: Job, source: Object) -> str | None:
    if not (key := source.get("secretKeyRef") or {}).get("name", "").startswith(f"{job.metadata.name}-env-"):
        return None
    try:
        secret = connection.request("GET", connection.path(SECRETS, key["name"]))
    except ClusterError:
        return None
    if secret["metadata"].get("labels", {}).get(JOB_LABEL) != job.metadata.name:
        return None
    return os.fsdecode(base64.b64decode(secret["data"][key["key"]])).replace("$", "$$")


def _packages(pins: list[str], code: Path, target: Path, warn: Warn) -> Path | None:
    """Returns a folder with the job's packages: the job's very own if they were built for this kind of machine."""
    if not pins:
        return None
    own = code / ENVIRONMENT / f"lib/python{sysconfig.get_python_version()}/site-packages"
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    if sys.platform == "linux" and own.is_dir() and all(p.name.endswith(suffix) for p in own.rglob("*.cpython-*.so")):
        return own
    warn("The job's packages are for another Python or machine, so the same versions are installed for this replay.")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target), "--", *pins]
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        warn(f"pip has failed, so the replay uses this machine's packages in place of {' '.join(pins)}.")
        return None
    return target
