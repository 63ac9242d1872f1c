"""Runs what the manual tells users to run, and checks that its pages hang together."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.harness.manual import ROOT, block, patched
from virtualflow_api.job import JobSpec
from virtualflow_api.pool import Pool

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tools/*/README.md")]
TUTORIAL = "docs/getting-started/tutorial.md"


def shell(commands, folder):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_the_readmes_demo_shows_equal_digests_and_leaves_nothing_behind():
    demo, tests = block("README.md", "make demo").splitlines()
    before = set(ROOT.iterdir())
    done = shell(demo, ROOT)
    digests = [line.split()[-1] for line in done.stdout.splitlines() if line.startswith(("one worker:", "elastic:"))]
    assert len(digests) == 2 and digests[0] == digests[1] and len(digests[0]) == 64
    assert "was killed by SIGKILL" in done.stderr
    assert all(path.name.startswith(".") for path in set(ROOT.iterdir()) - before)
    assert "pytest" in shell(tests.replace("make", "make --dry-run"), ROOT).stdout


@pytest.mark.slow
def test_the_demo_catches_a_worker_that_flips_bits(tmp_path):
    done = shell(block("docs/guides/audits-and-replays.md", "--flip-bits"), tmp_path)
    assert "elastic-0 computed wrongly at step 340" in done.stderr and "the same, bit for bit" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_readmes_script_runs_with_the_local_commands(tmp_path):
    (tmp_path / "train.py").write_text(block("README.md", "import virtualflow as"))
    done = shell(block("docs/guides/local.md", "virtualflow run"), tmp_path)
    assert "Succeeded" in done.stdout and "digest: " in done.stdout
    assert all((tmp_path / name).exists() for name in ("runs/first/output/model.keras", "model.weights.h5"))
    assert "Thinned" not in (tmp_path / "report.html").read_text()


def ported_tutorial_script():
    """Returns the tutorial's plain script with the changes of its second step."""
    return patched(block(TUTORIAL, "model.compile("), block(TUTORIAL, "+import virtualflow"))


@pytest.mark.slow
def test_the_tutorials_job_ends_with_the_scripts_digest_and_a_model_that_keras_loads(tmp_path):
    (tmp_path / "train.py").write_text(ported_tutorial_script().replace("epochs=30", "epochs=1"))
    (tmp_path / "load.py").write_text(block(TUTORIAL, "load_model"))
    digest = shell("python train.py", tmp_path).stdout.rpartition("trained: ")[2]
    assert shell(block(TUTORIAL, "virtualflow run"), tmp_path).stdout.endswith(f"digest: {digest}")
    assert "Total params" in shell(block(TUTORIAL, "virtualflow report") + "python load.py", tmp_path).stdout


@pytest.mark.parametrize("page", ["docs/guides/pools.md", "docs/guides/mixed-hardware.md"])
def test_the_simulator_runs_as_shown(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert "median JCT" in shell(block(page, "virtualflow simulate"), tmp_path).stdout


def test_the_manifests_for_mixed_hardware_are_valid():
    spec = yaml.safe_load(block("docs/guides/mixed-hardware.md", "workerGroups:"))["spec"]
    spec = JobSpec.model_validate(spec | {"template": {"spec": {"containers": [{}]}}})
    assert spec.template_for("spot")["spec"]["nodeSelector"] == {"capacity": "spot"}
    assert Pool.model_validate(yaml.safe_load(block("docs/guides/mixed-hardware.md", "typeSpeeds:"))).spec.type_speeds


def test_the_reference_is_current():
    assert shell("python docs/reference/api.py", ROOT).stdout == (ROOT / "docs/reference/api.md").read_text(), (
        "make reference"
    )


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_the_index_lists_every_page(index):
    links = re.findall(r"\]\(([^)#]+\.md)\)", (ROOT / index).read_text())
    assert set(ROOT.glob("docs/*/*.md")) <= {(ROOT / index).parent / link for link in links}


def test_the_glossary_has_at_most_twenty_words():
    rows = re.findall(r"^\| (?!Word \||--- )(.+?) \|", (ROOT / "docs/internals/glossary.md").read_text(), re.MULTILINE)
    words = [word for row in rows for word in row.split(",")]
    assert 0 < len(words) <= 20, words


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflows_pass_actionlint():
    assert shell("actionlint .github/workflows/*", ROOT).stdout == ""
