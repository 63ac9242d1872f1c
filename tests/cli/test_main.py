"""What all commands share: finding them, parsing their words, and their exit codes."""

import os
import subprocess
import sys

import pytest
import yaml

from testbed.local_job import CLI
from tests.cli.in_process import call
from tests.harness.manual import ROOT
from virtualflow_api import __version__
from virtualflow_cli.main import COMMANDS

NAMES = sorted(path.stem for path in COMMANDS.glob("[a-z]*.py"))
SUBMIT = ["submit", "--name", "mine", "--image", "trainer:1", "--virtual-nodes", "4", "--dry-run"]


def imported_by(code):
    done = subprocess.run([sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(), set(done.stdout.decode().splitlines()[-1].split())


def test_the_help_lists_every_command_and_imports_none():
    shown, modules = imported_by("from virtualflow_cli.main import main; main(['--help'])")

    assert "  scale       Resize a job.\n" in shown and all(f"\n  {name} " in shown for name in NAMES)
    assert not modules & {"virtualflow_cli.commands", "pydantic"}


def test_the_version_is_printed():
    assert call("--version").stdout == f"{__version__}\n"


def test_export_refuses_a_wrong_suffix_before_it_imports_tensorflow():
    _, modules = imported_by("from virtualflow_cli.main import main; assert main(['export', '.', '-o', 'a.h5']) == 2")

    assert "tensorflow" not in modules and ".weights.h5" in call("export", ".", "-o", "a.h5").stderr


def test_what_runs_in_pods_needs_nothing_that_the_trainers_image_lacks():
    _, modules = imported_by(
        "from virtualflow_cli import stored_run; from virtualflow_cli.commands import export; "
        "import virtualflow_cli.files.wire"
    )

    assert not modules & {"kopf", "kubernetes", "yaml", "chardet", "matplotlib", "pathspec", "prometheus_client"}


@pytest.mark.parametrize("name", NAMES)
def test_each_command_has_help(name):
    done = call(name, "-h")
    assert done.returncode == 0 and done.stdout.startswith(f"Usage: virtualflow {name} ")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "Commands:"),
        ("__init__", "no command '__init__'. Choose from: check, "),
        ("run --virtual-nodes 2 -- true", "--dir"),
        ("run --dir job --virtual 2 -- true", "--virtual"),
        ("run --dir job --resume never -- true", "'IfSame', 'Always', 'Never'"),
        ("scale job two", "'two'"),
        ("status job -n team", "Did you mean vfj/job?"),
    ],
)
def test_a_wrong_command_line_exits_with_2(tmp_path, words, said):
    done = call(*words.split(), cwd=tmp_path)
    assert done.returncode == 2 and said in done.stderr and not done.stdout


@pytest.mark.parametrize("namespace", [["-n", "team"], ["-nteam"], ["-n=team"], ["--namespace=team"]])
def test_the_words_after_two_dashes_are_the_scripts_own(namespace):
    words = ["python", "-h", "-n=a b", "--", "--dry-run", "", "1e-3"]
    printed = call(*SUBMIT, *namespace, "--", *words).stdout

    job = yaml.safe_load(printed)
    assert job["metadata"]["namespace"] == "team" and "'1e-3'" in printed
    assert job["spec"]["template"]["spec"]["containers"][0]["command"] == words


def test_ctrl_c_exits_with_130(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("virtualflow_cli.commands.status.read_job", interrupt)
    assert call("status", "job").returncode == 130


def test_a_reader_that_has_gone_ends_the_command_quietly_with_141():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        words = ["simulate", ROOT / "examples/pools/trace.csv", "--gpus", "8"]
        env = os.environ | {"PYTHONUNBUFFERED": "1"}
        done = subprocess.run([*CLI, *words], stdout=output, stderr=subprocess.PIPE, env=env)

    assert (done.returncode, done.stderr) == (141, b"")
