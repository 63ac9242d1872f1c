"""Has a pod prepare a job's code and packages, and later fetches or removes what it made."""

import base64
import io
import tempfile
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from virtualflow.workspace import archive
from virtualflow_api.job import Job
from virtualflow_api.workspace import INLINE_ARCHIVE, LOCATION, WORKSPACE, Order, Prepared, StoredArchive
from virtualflow_cli.formatting import printable
from virtualflow_cli.remote import holders
from virtualflow_cli.remote.code import Code
from virtualflow_cli.remote.connection import ApiServer, ClusterError
from virtualflow_cli.remote.manifest import CODE_VOLUME, IN_POD
from virtualflow_cli.remote.storage_pod import LIFE_SECONDS, Warn, running_pod
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.kube.client import SECRETS, Object
from virtualflow_operator.kube.pods.keeper import request_little
from virtualflow_operator.kube.pods.side_pods import SCRATCH, build_storage_pod, mount_empty_folder
from virtualflow_operator.kube.pods.volumes import CLAIM_MOUNT

REMOVAL_SECONDS = 30


def prepare(connection: ApiServer, job: Job, code: Code, index: str | None, warn: Warn) -> Prepared:
    """Installs the requirements in a pod of the job's image, and has the result kept where workers can read it."""
    checkpoint = job.spec.checkpoint
    order = Order(
        archive_bytes=len(code.archive),
        requirements=code.requirements,
        index=index,
        storage=storage_under(checkpoint.uri or CLAIM_MOUNT, job) if checkpoint else None,
        holders=holders.address_of(job),
    )
    wanted = _build_pod(job, "prepare")
    mount_empty_folder(wanted["spec"], WORKSPACE)
    holders.make_serve(wanted, job)
    with running_pod(connection, wanted, warn) as pod:
        answer, given = io.BytesIO(), f"{order.to_json()}\n".encode() + code.archive
        said = _run(connection, pod, ["prepare", WORKSPACE, SCRATCH], answer, given)
        try:
            prepared = Prepared.model_validate_json(answer.getvalue())
        except ValidationError:
            raise ClusterError(said or "The pod that prepares the code ended early. It may lack memory.", 0) from None
        if prepared.stored and not checkpoint:
            holders.start_holders(connection, job, prepared.stored)
    return prepared


def fetch_workspace(connection: ApiServer, job: Job, folder: Path, warn: Warn) -> bool:
    """Unpacks the job's code and packages into `folder`. Returns False if `submit` sent the job neither."""
    files = _secret_files(connection, job)
    if INLINE_ARCHIVE in files:
        archive.unpack(io.BytesIO(files[INLINE_ARCHIVE]), folder)
    elif LOCATION in files:
        stored, wanted = StoredArchive.model_validate_json(files[LOCATION]), _build_pod(job, "fetch")
        wanted["metadata"]["labels"][holders.READS_LABEL] = job.metadata.uid
        with running_pod(connection, wanted, warn) as pod, tempfile.TemporaryFile() as file:
            said = _run(connection, pod, ["send", stored.url, stored.sha256], file)
            if archive.checksum(file) != stored.sha256:
                raise ClusterError(said or "The copy of the job's code was cut off.", 0)
            archive.apply_cipher(file, stored.key)
            archive.unpack(file, folder)
    return bool(files)


def remove_workspace(connection: ApiServer, job: Job, warn: Warn) -> None:
    """Removes the job's archive from its storage, if it has one there. One that stays is useless without the job."""
    try:
        if job.spec.checkpoint and (location := _secret_files(connection, job).get(LOCATION)):
            with running_pod(connection, _build_pod(job, "remove"), warn, REMOVAL_SECONDS) as pod:
                url = StoredArchive.model_validate_json(location).url
                if said := _run(connection, pod, ["remove", url], io.BytesIO()):
                    raise ClusterError(said, 0)
    except ClusterError as error:
        warn(f"An encrypted copy of the code may stay in the job's storage. Its key goes with the job. {error}")


def _secret_files(connection: ApiServer, job: Job) -> dict[str, bytes]:
    for volume in job.spec.template["spec"].get("volumes") or []:
        if volume.get("name") == CODE_VOLUME and "secret" in volume:
            secret = connection.request("GET", connection.path(SECRETS, volume["secret"]["secretName"]))
            data = secret.get("data") or {}
            return {name: base64.b64decode(data[name]) for name in (INLINE_ARCHIVE, LOCATION) if name in data}
    return {}


def _build_pod(job: Job, purpose: str) -> Object:
    pod = build_storage_pod(job, purpose, ["sleep", str(LIFE_SECONDS)])
    pod["spec"]["activeDeadlineSeconds"] = LIFE_SECONDS
    request_little(pod["spec"]["containers"][0])
    return pod


def _run(connection: ApiServer, pod: Object, arguments: list[str], output: IO[bytes], given: bytes = b"") -> str:
    """Runs one of the commands of `virtualflow.workspace`, and returns what it said on standard error."""
    said, container = b"", pod["spec"]["containers"][0]["name"]
    for data, text in connection.execute(pod["metadata"]["name"], container, [*IN_POD, *arguments], given):
        output.write(data)
        said += text
    return printable(said.decode(errors="replace").strip())
