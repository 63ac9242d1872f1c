"""Calls a command in the test's own process, for tests in which a process of its own would prove nothing."""

import contextlib
import io
import os
import subprocess
import tempfile
from unittest import mock

from virtualflow_cli.main import main


def call(*words, cwd=".", env=None, input=""):
    """Returns what `subprocess.run` would. `env` is added to this process's environment."""
    with (
        # These are real files, since a command may hand them to a process that it starts.
        tempfile.TemporaryFile("a+", buffering=1) as out,
        tempfile.TemporaryFile("a+", buffering=1) as errors,
    ):
        stdin = io.TextIOWrapper(io.BytesIO(input.encode()))
        with (
            mock.patch.multiple("sys", stdin=stdin, stdout=out, stderr=errors),
            mock.patch.dict(os.environ, env or {}),
            contextlib.chdir(cwd),
        ):
            code = main(list(map(str, words)))
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(words, code, out.read(), errors.read())
