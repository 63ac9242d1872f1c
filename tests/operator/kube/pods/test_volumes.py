import pytest

from tests.operator.kube.builders import job
from virtualflow_operator.control.backend import Refused
from virtualflow_operator.kube.pods.worker import build_pod

VOLUMES = [{"name": "nfs", "nfs": {"server": "s", "path": "/"}}, {"name": "scratch", "emptyDir": {}}]
MOUNTS = [{"name": "nfs", "mountPath": "/mnt/"}, {"name": "scratch", "mountPath": "/mnt/scratch"}]


def storing_at(uri):
    return job({"volumeMounts": MOUNTS}, {"volumes": VOLUMES}, checkpoint={"uri": uri})


@pytest.mark.parametrize(
    "uri", ["bucket/path", "/tmp/x", "file:///tmp/x", "/mnt/scratch/x", "/mnt2", "memory://x", "s3:/b"]
)
def test_a_place_in_the_pod_is_refused_with_the_cure(uri):
    with pytest.raises(Refused, match=r"would be lost .* checkpoint\.claimName, or a URL"):
        build_pod(storing_at(uri), 0, "secret")


@pytest.mark.parametrize("uri", ["/mnt/runs", "file:///mnt", "gs://bucket"])
def test_a_lasting_place_is_taken(uri):
    assert uri in str(build_pod(storing_at(uri), 0, "secret"))


def test_a_job_that_already_trains_still_gets_its_workers():
    running = storing_at("/tmp/x")
    running.status.membership.number = 1
    assert build_pod(running, 1, "secret")["metadata"]["name"] == "fashion-1"


def test_a_claim_that_the_template_reads_stays_read_only_there_and_takes_checkpoints():
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "shared", "readOnly": True}}
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    pod = {"volumes": [volume], "initContainers": [{"name": "check", **mounts}]}
    spec = build_pod(job(mounts, pod, checkpoint={"claimName": "shared"}), 0, "secret")["spec"]

    assert spec["volumes"] == [{"name": "data", "persistentVolumeClaim": {"claimName": "shared"}}]
    theirs = {"name": "data", "mountPath": "/data", "readOnly": True}
    assert spec["containers"][0]["volumeMounts"] == [theirs, {"name": "data", "mountPath": "/virtualflow"}]
    assert spec["initContainers"][0]["volumeMounts"] == [theirs]
