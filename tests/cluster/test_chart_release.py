import pytest

from testbed.cluster.jobs import Job, manifest
from testbed.cluster.kubectl import Refusal

pytestmark = pytest.mark.cluster


def may(kubectl, user, verb, resource):
    try:
        return kubectl("auth", "can-i", verb, resource, "--as", user).strip() == "yes"
    except Refusal as refusal:
        assert str(refusal).startswith("no")
        return False


def test_the_operator_can_create_secrets_but_never_read_them(release, module_kubectl):
    verbs = ["create", "get", "list", "watch", "update", "patch", "delete"]
    assert [verb for verb in verbs if may(module_kubectl, release.user, verb, "secrets")] == ["create"]
    assert not may(module_kubectl, release.user, "patch", "virtualflowjobs.virtualflow.dev")


def test_workers_have_no_credentials_and_pass_the_restricted_level(kubectl):
    kubectl("label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted")
    job = Job.apply(kubectl, manifest("confined"))
    assert "violates PodSecurity" in job.await_obstacle("Forbidden")

    context = {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    context["seccompProfile"] = {"type": "RuntimeDefault"}
    kubectl.apply(manifest("confined", {"securityContext": context}))
    (pod,) = job.await_running_pods(1).values()
    assert "volumes" not in pod["spec"]


def test_namespaces_delete_after_an_uninstall(release, kubectl):
    job = Job.apply(kubectl, manifest("orphan"))
    job.await_running_pods(1)
    key = release.kubectl.get("secret", "virtualflow-key")["data"]
    release.kubectl.helm("uninstall", "virtualflow")
    try:
        job.eventually(lambda: not release.pods(), "the operator to stop")
        kubectl("delete", "namespace", kubectl.namespace, "--timeout=180s")
        assert kubectl.get("namespace", kubectl.namespace) is None
    finally:
        release.install()
    assert release.kubectl.get("secret", "virtualflow-key")["data"] == key
