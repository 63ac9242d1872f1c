"""Fetches a job's weights through a pod of its own image.

For a job with storage that is a new pod, which has the volume and the credentials. Otherwise it is the job's keeper.
"""

import hashlib
import secrets
import tempfile
from pathlib import Path
from typing import IO

from virtualflow.bundle import unpack
from virtualflow_api.atomic_file import atomic_write
from virtualflow_api.job import Job
from virtualflow_cli import frameworks
from virtualflow_cli.errors import UserError
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.storage_pod import Warn, note_fetched, storage_pod
from virtualflow_operator.kube.pods.side_pods import SCRATCH

# Each of these commands makes the file $1 from the job's folder $0.
EXPORT = 'python3 -m virtualflow_cli export "$0" -o "$1"'
BUNDLE = 'python3 -m virtualflow.bundle "$1.d" "$1"'
EXPORT_MODELS = f'mkdir "$1.d" && python3 -m virtualflow_cli export "$0" -o "$1.d/model.safetensors" && {BUNDLE}'
# This ends with the file's checksum on standard error, since a stream that is cut off looks like one that has ended.
SEND = 'trap \'rm -rf "$1" "$1.d"\' EXIT; {{ {make}; }} >&2 && cat "$1" && sha256sum "$1" >&2'


def export_through_a_pod(connection: ApiServer, job: Job, output: Path, warn: Warn) -> str:
    """Writes the job's newest weights to `output`, and returns what `virtualflow export` said in the pod."""
    try:
        framework = frameworks.of_weights_file(output)
    except UserError as error:
        raise ClusterError(str(error), 0) from None
    if not output.parent.is_dir():
        raise ClusterError(f"The weights are to go to {output}, but there is no folder {output.parent}.", 0)
    made = f"{SCRATCH}/{secrets.token_hex(4)}{framework.weights_suffix}"
    if framework == frameworks.TORCH:
        return _export_models(connection, job, made, output, warn)
    with atomic_write(output) as file:
        said = _fetch(connection, job, EXPORT, made, file, warn)
    return said.replace(made, str(output))


def _export_models(connection: ApiServer, job: Job, made: str, output: Path, warn: Warn) -> str:
    """Fetches a file for each model of a PyTorch job. Whatever the pod sends, their names start as `output`'s does."""
    with tempfile.TemporaryDirectory(dir=output.parent) as folder, tempfile.TemporaryFile(dir=folder) as file:
        said = _fetch(connection, job, EXPORT_MODELS, made, file, warn)
        file.seek(0)
        unpack(file, Path(folder))
        stem = output.name.removesuffix(".safetensors")
        for path in Path(folder).glob("model.*"):
            if path.suffix == ".safetensors":
                path.replace(output.with_name(stem + path.name.removeprefix("model")))
    return said.replace(f"{made}.d/model", str(output).removesuffix(".safetensors"))


def _fetch(connection: ApiServer, job: Job, make: str, made: str, file: IO[bytes], warn: Warn) -> str:
    """Runs the shell command `make` in a pod, and copies the file `made` from there into `file`."""
    checksum, said = hashlib.sha256(), b""
    with storage_pod(connection, job, warn) as (pod, source):
        command = ["sh", "-c", SEND.format(make=make), source, made]
        for data, text in connection.execute(pod["metadata"]["name"], pod["spec"]["containers"][0]["name"], command):
            file.write(data)
            checksum.update(data)
            said += text
    *lines, last = said.decode(errors="replace").strip().splitlines() or [""]
    if last.split() == [checksum.hexdigest(), made]:
        note_fetched(connection, job)
        return "\n".join(text for text in lines if text.startswith(("Wrote ", "virtualflow: ")))
    if last.startswith("virtualflow: "):
        raise ClusterError(last.removeprefix("virtualflow: "), 0)
    raise ClusterError("The copy failed, or was cut off. Its pod said:\n" + "\n".join([*lines[-20:], last]), 0)
