import pytest

from testbed.cluster import light_script
from testbed.cluster.jobs import Job
from testbed.cluster.kubectl import Kubectl, Release, new_namespace, setting


@pytest.fixture(scope="session")
def release():
    kubeconfig = setting("KUBECONFIG", "the kubeconfig of a cluster that the tests may disturb (see CONTRIBUTING.md)")
    release = Release(Kubectl(kubeconfig, "virtualflow-test"))
    release.kubectl("apply", "--server-side", "--force-conflicts", "-f", "crds")
    release.install()
    return release


@pytest.fixture
def kubectl(release):
    with new_namespace(release.kubectl) as kubectl:
        yield kubectl


@pytest.fixture(scope="module")
def module_kubectl(release):
    with new_namespace(release.kubectl) as kubectl:
        yield kubectl


@pytest.fixture(scope="session")
def undisturbed_digest(release):
    with new_namespace(release.kubectl) as kubectl:
        job = Job.train(kubectl, "undisturbed")
        job.await_running_pods(1)
        status = job.finish()
    assert status["resizes"] == []
    return status["digest"]


@pytest.fixture(scope="module")
def claim(module_kubectl):
    path = setting("SHARED_PATH", "a folder that all nodes share and anyone can write to")
    name = module_kubectl.namespace
    size, access = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = access | {"capacity": size, "hostPath": {"path": path}}
    request = access | {"resources": {"requests": size}, "volumeName": name}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", request)):
        module_kubectl.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    yield name
    module_kubectl("delete", "persistentvolume", name, "--wait=false")


@pytest.fixture(scope="session")
def light_digest():
    return light_script.undisturbed_digest()
