"""The labels and owner references that tie an object to its job."""

from virtualflow_api.job import GROUP, JOB_LABEL, KIND, VERSION, Job
from virtualflow_operator.kube.client import Object

JOB_UID_LABEL = f"{GROUP}/job-uid"
WORKER_LABEL = f"{GROUP}/worker"
GROUP_LABEL = f"{GROUP}/worker-group"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
TRAINER_ANNOTATION = f"{GROUP}/trainer"


def unique_name(job: Job) -> str:
    """Returns a name for the job's objects that no earlier job of the same name has used."""
    return f"{job.metadata.name}-{job.metadata.uid[:8]}"


def owner_of(name: str, uid: str) -> Object:
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": name, "uid": uid}


def owned_metadata(job: Job, name: str) -> Object:
    """Returns the metadata of an object that is deleted with the job."""
    owner = owner_of(job.metadata.name, job.metadata.uid)
    return {
        "name": name,
        "namespace": job.metadata.namespace,
        "labels": {JOB_LABEL: job.metadata.name, JOB_UID_LABEL: job.metadata.uid},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }


def worker_of(pod: Object) -> tuple[str, int] | None:
    """Returns the UID of a pod's job and its worker id, or None if it is no worker."""
    metadata = pod["metadata"]
    worker = metadata.get("labels", {}).get(WORKER_LABEL, "")
    for owner in metadata.get("ownerReferences", []):
        # A copy of a worker, such as `kubectl debug` makes, has its labels but not its name.
        if owner["kind"] == KIND and worker.isdecimal() and metadata["name"] == f"{owner['name']}-{worker}":
            return owner["uid"], int(worker)
    return None
