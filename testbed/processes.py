"""Starts scripts and `virtualflow` commands as forks of the test run's warm processes, or cold if there are none."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

from testbed.startup import shared_starts
from virtualflow_cli.local.warm.client import SLOW_PACKAGES
from virtualflow_cli.local.warm.preamble import imports_any

CLI = [sys.executable, "-m", "virtualflow_cli"]
_CLI_IMPORTS = [f"import virtualflow_cli.{name}" for name in ("main", "commands.run", "local.manifest")]
# A fork has a session of its own, so nothing else would end it when a test run is killed. 1 is PR_SET_PDEATHSIG.
_END_WITH_THE_RUN = """import ctypes, os
warm = os.getpid()
os.register_at_fork(after_in_child=lambda: os.getppid() == warm and ctypes.CDLL(None).prctl(1, 9))"""


class Fork:
    """A forked process, which is used like a `subprocess.Popen`."""

    def __init__(self, command, process, warm):
        self.args, self.pid, self.poll = command, process.pid, process.poll
        self._process, self._warm = process, warm

    @property
    def returncode(self):
        return self._process.returncode

    def wait(self, timeout=None):
        if self._process.wait(timeout) is None:
            assert not self._process.is_orphan, "the warm process has ended"
            raise subprocess.TimeoutExpired(self.args, timeout)
        self._warm.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(command, stdout, stderr, cwd=None, env=None, stdin=None):
    """Starts a command. Its streams are open files, and by default it has no input."""
    command, directory, env = list(map(str, command)), os.path.abspath(cwd or ""), dict(env or os.environ)
    with open(os.devnull) as nothing:
        streams = [file.fileno() for file in (stdin or nothing, stdout, stderr)]
        if shared_starts.is_shared() and (planned := shared_starts.plan(command, directory, env)):
            launch, steps = planned[0], _CLI_IMPORTS if command[:3] == CLI else planned[1]
            if steps is _CLI_IMPORTS or imports_any(steps, SLOW_PACKAGES):
                warm = shared_starts.start_warm_process(launch, steps := [*steps, _END_WITH_THE_RUN], directory, env)
                if warm.good_steps() == len(steps) and (process := warm.fork(launch, directory, env, streams)):
                    return Fork(command, process, warm)
        return subprocess.Popen(command, cwd=cwd, env=env, stdin=streams[0], stdout=stdout, stderr=stderr)


def run(command, cwd=None, env=None, input="", check=False, timeout=300):
    """Returns what `subprocess.run` would, with the output captured as text."""
    with contextlib.ExitStack() as files:
        stdin, stdout, stderr = (files.enter_context(tempfile.TemporaryFile("a+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = start(command, stdout, stderr, cwd, env, stdin)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())
    assert not (check and done.returncode), done.stderr
    return done
