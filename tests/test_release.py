"""`tools/release`, in a repository that has just the files which its steps read."""

import os
import re
import shutil
import subprocess
import zipfile

import pytest

from tests.harness.manual import ROOT
from virtualflow_api import __version__

TAG = f"v{__version__}"
FILES = "tools/release api trainer operator cli core charts requirements pyproject.toml README.md LICENSE CHANGELOG.md"


def run(folder, *words, check=True):
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=check)


def commit(clone):
    run(clone, "git", "-c", "user.name=a", "-c", "user.email=a@example.test", "commit", "--allow-empty", "-am", "a")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    run(ROOT, "cp", "--archive", "--parents", *FILES.split(), ".gitignore", clone)
    run(clone, "git", "init")
    run(clone, "git", "add", ".")
    commit(clone)
    return clone


def test_a_tag_of_another_version_or_commit_is_refused(clone):
    def refusal(tag):
        done = run(clone, "tools/release", tag, "registry.test", "notes", check=False)
        assert done.returncode == 2
        return done.stderr

    assert f"The tag is v0.0.1, but the version is {__version__}" in refusal("v0.0.1")
    run(clone, "git", "tag", TAG)
    commit(clone)
    assert "not the one that is checked out" in refusal(TAG)
    run(clone, "git", "tag", "--force", TAG)


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
def test_the_chart_names_exactly_the_images_that_the_workflow_builds(clone):
    run(clone, "tools/release", TAG, "registry.test/Our-Team", "chart", "notes")
    chart = f"dist/virtualflow-{__version__}.tgz"
    objects = run(clone, "helm", "template", chart, "--kubeconfig", os.devnull, "--kube-version", "1.30.0").stdout

    built = re.search(r"image: \[(.*)\]", (ROOT / ".github/workflows/release.yaml").read_text())[1].split(", ")
    named = re.findall(r'[iI]mage: "?([^"\s]+)', objects)
    assert set(named) == {f"registry.test/our-team/virtualflow-{name}:{__version__}" for name in built}
    notes = (clone / "dist/CHANGELOG.md").read_text()
    assert notes.strip() and "\n## " not in notes


@pytest.mark.slow
def test_both_wheels_hold_the_committed_source_and_the_licence(clone):
    (clone / "api/virtualflow_api/not_committed.py").touch()
    run(clone, "tools/release", TAG, "registry.test", "wheels")

    source = run(clone, "git", "ls-files", "api", "trainer", "operator", "cli").stdout.split()
    for name in ("virtualflow", "virtualflow_core"):
        files = zipfile.ZipFile(clone / f"dist/{name}-{__version__}-py3-none-any.whl").namelist()
        assert {each for each in files if ".dist-info/" not in each} == {each.partition("/")[2] for each in source}
        assert any(each.endswith("/LICENSE") for each in files)
