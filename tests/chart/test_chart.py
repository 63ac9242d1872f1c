import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from virtualflow_api import __version__
from virtualflow_operator.kube.jobs.isolation import OPERATOR_LABELS

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/virtualflow"

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")


def helm(*arguments):
    command = ["helm", *arguments, CHART, "--kubeconfig", os.devnull, "--kube-version", "1.30.0"]
    return subprocess.run(command, capture_output=True, text=True)


def render(*values):
    """Returns the chart's objects, by kind."""
    done, kinds = helm("template", "virtualflow", "--namespace=system", *(f"--set={value}" for value in values)), {}
    assert done.returncode == 0, done.stderr
    for resource in filter(None, yaml.safe_load_all(done.stdout)):
        kinds.setdefault(resource["kind"], []).append(resource)
    return kinds


def operator(kinds):
    (deployment,) = kinds["Deployment"]
    return deployment["spec"]["template"]


def test_the_chart_lints_clean():
    done = helm("lint", "--strict")
    assert done.returncode == 0, done.stdout


def test_the_chart_has_the_projects_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("value", "named"),
    [("image.pullPolicy=Often", "pullPolicy"), ("imge.tag=1", "imge"), ("namespaces={A}", "namespaces")],
)
def test_a_bad_value_is_named(value, named):
    done = helm("template", "virtualflow", f"--set={value}")
    assert done.returncode != 0 and named in done.stderr


def test_the_defaults_for_jobs_are_where_their_users_can_read_them_and_hold_no_password():
    def defaults(*values):
        maps = render("jobDefaults.image=trainer:1", *values)["ConfigMap"]
        return {each["metadata"]["namespace"]: each["data"] for each in maps}

    assert defaults() == {"kube-public": {"image": "trainer:1"}} and "ConfigMap" not in render()
    assert list(defaults("namespaces={a,b}")) == ["a", "b"]
    assert "packageIndex" in helm("template", "x", "--set=jobDefaults.packageIndex=https://me:word@index.test").stderr


def test_the_operator_is_confined_and_known_to_network_policies():
    pod = operator(render("image.repository=example.test/operator", "image.tag=12"))
    (container,) = pod["spec"]["containers"]
    assert container["image"] == "example.test/operator:12"
    assert pod["spec"]["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    assert OPERATOR_LABELS.items() <= pod["metadata"]["labels"].items()
    assert "--network-policy-from=system" in container["args"]


def test_chosen_namespaces_need_no_cluster_wide_rights():
    kinds = render("namespaces={a,b}", "aggregateRoles=false", "metrics.secure=false")
    assert not kinds.keys() & {"ClusterRole", "ClusterRoleBinding"}
    assert [binding["metadata"]["namespace"] for binding in kinds["RoleBinding"]] == ["system", "a", "b"]
    assert {"--namespace=a", "--namespace=b"} <= set(operator(kinds)["spec"]["containers"][0]["args"])


@pytest.mark.parametrize(("values", "flags"), [([], []), (["encrypted=false"], ["--encrypted=false"])])
def test_the_chart_decides_on_nccl_only_when_told(values, flags):
    assert [flag for flag in operator(render(*values))["spec"]["containers"][0]["args"] if "encrypted" in flag] == flags


def test_without_network_policies_there_is_no_right_to_them():
    assert "network" not in str(render("networkPolicy.enabled=false"))


def test_a_key_of_ones_own_replaces_the_generated_one():
    kinds = render("existingKeySecret=mine")
    assert "virtualflow-key" not in str(kinds)
    assert operator(kinds)["spec"]["volumes"][0]["secret"]["secretName"] == "mine"


@pytest.mark.parametrize(("written", "tag"), [("20261229", "20261229"), ("'1.10'", "1.10"), ("v1", "v1")])
def test_a_tag_from_a_values_file_keeps_its_digits(tmp_path, written, tag):
    (tmp_path / "values.yaml").write_text(f"image: {{tag: {written}}}")
    assert f'virtualflow-operator:{tag}"' in helm("template", "virtualflow", "-f", tmp_path / "values.yaml").stdout


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        (["-n", "default"], True),
        (["-n", "team", "--set=namespaces={team}"], True),
        (["-n", "virtualflow-system"], False),
    ],
)
def test_an_install_beside_jobs_is_warned_of(flags, warned):
    command = ["helm", "install", "virtualflow", CHART, "--dry-run=client", "--kubeconfig", os.devnull, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "To try it" in done.stdout and ("WARNING" in done.stdout) == warned, done.stderr
