"""Completion in real shells, at a terminal."""

import os
import pty
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.in_process import call
from tests.cli.test_main import imported_by

SHELLS = {
    "bash": (["--norc"], "source ./script"),
    "zsh": (["--no-rcs"], "autoload -U compinit; compinit -u -D; source ./script"),
    "fish": (["--no-config"], "source ./script"),
}


def completed(shell, folder, typed, **env):
    """Types each line and a Tab, and yields the words that the shell then has."""
    flags, setup = SHELLS[shell]
    (folder / "script").write_text(call("completion", shell).stdout)
    (folder / "words").write_text('echo "<$*>"')
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TERM": "xterm", **env}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = ["setsid", "--ctty", shell, *flags, "-i"]
    with subprocess.Popen(command, cwd=folder, env=env | {"HOME": str(folder)}, **streams) as process:
        try:
            for line in ["", *typed]:
                # Ctrl-A goes to the start of the line, to have it printed instead of run.
                os.write(ours, (f"{line}\t\x01sh words \n" if line else f"{setup}; sh words virtualflow\n").encode())
                seen = b""
                while b">" not in seen.partition(b"<virtualflow")[2]:
                    assert select.select([ours], [], [], 60)[0], seen
                    seen += os.read(ours, 4096)
                if line:
                    yield seen.partition(b"<virtualflow ")[2].partition(b">")[0].decode().rstrip("/")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_flags_and_folders_are_completed(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not on PATH")
    (tmp_path / "runs").mkdir()
    typed = ["virtualflow susp", "virtualflow logs --fol", "virtualflow logs ru"]
    assert list(completed(shell, tmp_path, typed)) == ["suspend", "logs --follow", "logs runs"]


def test_completing_a_command_imports_none():
    variables = {"_VIRTUALFLOW_COMPLETE": "bash_complete", "COMP_WORDS": "virtualflow s", "COMP_CWORD": "1"}
    shown, modules = imported_by(
        f"import os; os.environ.update({variables}); from virtualflow_cli.main import main; main([])"
    )
    assert "plain,submit\n" in shown and not modules & {"virtualflow_cli.commands", "pydantic"}


@pytest.mark.parametrize("words", ["virtualflow typo -", "virtualflow logs --kubeconfig none vfj/"])
def test_a_mistake_on_the_line_prints_no_error(words):
    variables = {"_VIRTUALFLOW_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = call(env=variables)
    assert (done.returncode, done.stderr) == (0, "")
