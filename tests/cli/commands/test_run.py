import subprocess
import sys

import pytest

from testbed.local_job import is_running, virtualflow
from tests.cli.in_process import call


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --dir job -- true", "Give --virtual-nodes"),
        ("run --dir job --virtual-nodes 2", "either a manifest"),
        ("run --dir job --virtual-nodes 2 --replicas 3 -- true", "Use 2 replicas or fewer"),
        ("run --dir job --virtual-nodes 2 --checkpoint-every nan -- true", "seconds above 0"),
        ("run --dir job --virtual-nodes 2 -- train.py", "train.py is not a program"),
        ("run --dir job -f missing.yaml", "missing.yaml: No such file"),
        ("status job", "holds no job"),
        ("scale job 2", "holds no job"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(tmp_path, words, message):
    result = call(*words.split(), cwd=tmp_path)

    assert result.returncode == 2
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_command_gets_its_words_as_typed_and_leaves_no_child(tmp_path):
    script = 'sleep 1000 & echo $! > child; echo "$0" > word'
    result = virtualflow(
        "run", "--dir", "job", "--virtual-nodes", 2, "--", "sh", "-c", script, "$$ $(HOME)", cwd=tmp_path
    )

    assert result.returncode == 1 and "must call vf.init()" in result.stderr
    assert (tmp_path / "word").read_text() == "$$ $(HOME)\n"
    assert not is_running(int((tmp_path / "child").read_text()))
    again = call("run", "--dir", "job", "--virtual-nodes", 4, "--", "true", cwd=tmp_path)
    assert "virtualNodes 2, which cannot change to 4" in again.stderr


def test_the_controller_does_not_import_tensorflow():
    code = (
        "import sys, virtualflow_cli.commands.run, virtualflow_cli.commands.status; print('tensorflow' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
