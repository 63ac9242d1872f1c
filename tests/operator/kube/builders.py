from virtualflow_api.job import Job
from virtualflow_operator.kube.pods.worker import build_pod

UID = "0123abcd-0000-0000-0000-000000000000"


def job_resource(container=None, pod=None, metadata=None, version=1, **spec):
    trainer = {"name": "trainer", "image": "image"} | (container or {})
    template = {"metadata": metadata or {}, "spec": {"containers": [trainer]} | (pod or {})}
    identity = {"name": "fashion", "namespace": "team", "uid": UID, "creationTimestamp": "2026-03-04T05:06:07Z"}
    return {
        "metadata": identity | {"resourceVersion": str(version)},
        "spec": {"virtualNodes": 8, "template": template} | spec,
    }


def job(*args, **kwargs):
    return Job.model_validate(job_resource(*args, **kwargs))


def stored_pod(worker=0, version=1, metadata=None, **status):
    """A worker's pod as the API server returns it."""
    pod = build_pod(job(), worker, "secret")
    pod["metadata"] |= {"uid": f"pod-{worker}", "resourceVersion": str(version)} | (metadata or {})
    return pod | {"status": {"phase": "Pending"} | status}


def container(name="trainer", **state):
    return {"name": name, "image": "image", "state": state}
