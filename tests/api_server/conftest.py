"""These tests need only a control plane. The operator is a process on this machine, and no pod ever runs."""

import pytest

from testbed.cluster.kubectl import Kubectl, new_namespace, setting


@pytest.fixture(scope="session")
def api_server():
    kubeconfig = setting("KUBECONFIG", "the kubeconfig of a cluster that the tests may disturb (see CONTRIBUTING.md)")
    kubectl = Kubectl(kubeconfig, "default")
    kubectl("apply", "--server-side", "--force-conflicts", "-f", "crds")
    kubectl("wait", "--for=condition=Established", "-f", "crds", "--timeout=120s")
    return kubectl


@pytest.fixture
def kubectl(api_server):
    with new_namespace(api_server) as kubectl:
        yield kubectl


@pytest.fixture(scope="module")
def module_kubectl(api_server):
    with new_namespace(api_server) as kubectl:
        yield kubectl
