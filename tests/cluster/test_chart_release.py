import subprocess
from functools import partial

import pytest

from testbed.cluster.jobs import Job, manifest
from testbed.cluster.kubectl import OPERATOR_IMAGE, ROOT, Refusal, new_namespace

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


def test_a_chart_for_chosen_namespaces_serves_those_alone(release, kubectl):
    try:
        release.install(f"namespaces={{{release.kubectl.namespace}}}")
        ignored = Job.apply(kubectl, manifest("ignored", suspend=True))
        Job.apply(release.kubectl, manifest("served")).await_running_pods(1)
        release.kubectl("delete", "vfj", "served")
        assert ignored.status() == {}
        assert not release.kubectl.get("clusterrolebinding", f"virtualflow-{release.kubectl.namespace}")
    finally:
        release.install()


def test_an_uninstall_keeps_the_key_and_an_upgrade_from_the_first_chart_keeps_jobs(release, kubectl, tmp_path):
    """The old chart runs this release's image, whose flags must still serve it. Nobody upgrades the CRDs."""
    archive = subprocess.run(["git", "archive", "d17814e", "charts", "crds"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    key = release.kubectl.get("secret", "virtualflow-key")["data"]
    repository, _, tag = OPERATOR_IMAGE.rpartition(":")
    helm = release.kubectl.helm
    apply_definitions = partial(release.kubectl, "apply", "--server-side", "--force-conflicts", "-f")
    try:
        with new_namespace(release.kubectl) as doomed:
            orphan = Job.apply(doomed, manifest("orphan"))
            orphan.await_running_pods(1)
            helm("uninstall", "virtualflow")
            orphan.eventually(lambda: not release.pods(), "the operator to stop")
        apply_definitions(tmp_path / "crds")
        helm(
            "install",
            "virtualflow",
            tmp_path / "charts/virtualflow",
            "--skip-crds",
            f"--set=image.repository={repository},image.tag={tag}",
        )
        # This cluster has OpenShift's check of owner references, which the old image did not need to pass.
        kubectl("create", "role", "owner", "--verb=update", "--resource=virtualflowjobs.virtualflow.dev/finalizers")
        kubectl("create", "rolebinding", "owner", "--role=owner", f"--user={release.user}")
        job = Job.train(kubectl, "old", light=True, replicas=2)
        membership, before = job.await_group(2)["membership"], job.uids()

        release.kubectl("delete", "deployment", "virtualflow", "--cascade=foreground")  # As the changelog says.
        helm("upgrade", "virtualflow", "charts/virtualflow", "--reuse-values", "--set=image.tag=20261229")
        helm("upgrade", "virtualflow", "charts/virtualflow", "--reuse-values")  # The stored number is now a float.
        spec = release.kubectl.get("deployment", "virtualflow")["spec"]
        assert (spec["replicas"], spec["template"]["spec"]["containers"][0]["image"]) == (2, f"{repository}:20261229")
        assert "--open-declared-ports" not in spec["template"]["spec"]["containers"][0]["args"]
        helm("upgrade", "virtualflow", "charts/virtualflow", "--reuse-values", f"--set=image.tag={tag}")
        release.await_ready()
        assert job.await_progress()["membership"] == membership and job.uids() == before
        assert job.eventually(lambda: kubectl.items("pdb"), "its budget")[0]["spec"]["minAvailable"] == 1
        job.scale(1)
        job.await_group(1)
        assert "Apply this release's CRDs" in job.events("OldDefinition")[0]
        job.eventually(lambda: not kubectl.get("namespace", doomed.namespace), "a namespace with a job to be deleted")
    finally:
        apply_definitions("crds")
        release.install()
    assert release.kubectl.get("secret", "virtualflow-key")["data"] == key
