"""Drives a local job through the real command line."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from testbed import processes
from testbed.processes import CLI
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import WorkerProcess

SCRIPT = str(Path(__file__).with_name("train.py"))
NUMPY_SCRIPT = str(Path(__file__).with_name("numpy_train.py"))
STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"
PATIENCE_SECONDS = 180


def python_path(*folders):
    """Returns a PYTHONPATH with these folders before this process's own."""
    every = os.pathsep.join(map(str, [*folders, os.environ.get("PYTHONPATH", "")])).split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, every)))


def virtualflow(*words, **options):
    return processes.run([*CLI, *words], **options)


def wait_for(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class LocalJob:
    """A job of real processes. `spec` takes further fields of the manifest. The script finds `control` in $CONTROL.

    `launcher` holds words to put before the controller's command.
    """

    def __init__(
        self, path, script=SCRIPT, arguments=(), virtual_nodes=8, engine="zeromq", env=None, launcher=(), **spec
    ):
        self.path = Path(path)
        self.folder = JobFolder(self.path / "run")
        self.control = self.path / "control"
        self.control.mkdir(parents=True, exist_ok=True)
        self.script = str(script)
        self.command = [sys.executable, str(script), *map(str, arguments)]
        self.engine = engine
        self.launcher = launcher
        self.env = {"CONTROL": str(self.control), **(env or {})}
        self.spec = {"virtualNodes": virtual_nodes, "silenceSeconds": 60, **spec}
        self.controller = None

    def start(self, replicas=1, slow=True):
        """While `slow`, the test script dawdles and does not end."""
        self.slow(slow)
        paths = {"PYTHONPATH": python_path(self.env["PYTHONPATH"])} if "PYTHONPATH" in self.env else {}
        env = [{"name": name, "value": value} for name, value in (self.env | paths).items()]
        template = {"spec": {"containers": [{"name": "trainer", "command": self.command, "env": env}]}}
        manifest = {
            "apiVersion": "virtualflow.dev/v1alpha1",
            "kind": "VirtualFlowJob",
            "metadata": {"name": "job"},
            "spec": {**self.spec, "replicas": replicas, "template": template},
        }
        (self.path / "job.json").write_text(json.dumps(manifest))
        before = self._generation()
        words = ["run", "--dir", self.folder.path, "-f", self.path / "job.json", "--engine", self.engine]
        with (self.path / "controller.log").open("ab") as log, open(os.devnull, "wb") as nowhere:
            self.controller = processes.start([*self.launcher, *CLI, *words], nowhere, log, cwd=self.path)
        wait_for(lambda: self._generation() > before or self.controller.poll() is not None, "the job to be submitted")
        return self

    def slow(self, slow):
        (self.control / "slow").touch() if slow else (self.control / "slow").unlink(missing_ok=True)

    @property
    def status(self):
        return self.folder.store.read().status

    @property
    def pids(self):
        """The members' process ids, by worker id."""
        return {int(worker.name.rpartition("-")[2]): worker.pid for worker in self.status.workers}

    @property
    def chief(self):
        return self.status.membership.chief

    def all_pids(self):
        pids = []
        for path in self.folder.workers.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                pids.append(json.loads(path.read_text())["pid"])
        return pids

    def wait(self, condition, what):
        """Returns the first status for which `condition` holds."""

        def look():
            ended = self.controller.poll() is not None
            if condition(status := self.status):
                return status
            assert not ended, f"the job ended while waiting for {what}: {status.conditions}"

        return wait_for(look, what)

    def wait_training(self, workers, without=(), steps=2):
        """Waits for a group of this size, with none of the given workers, to take some steps."""

        def is_formed(status):
            members = status.membership.member_ids
            return (
                status.replicas == len(members) == workers and not status.ledger.change and not {*without} & {*members}
            )

        since = self.wait(is_formed, f"a group of {workers} without {without}").step
        return self.wait(lambda status: is_formed(status) and status.step >= since + steps, f"{steps} steps")

    def wait_condition(self, type):
        status = self.wait(lambda status: (c := status.condition(type)) and c.status == "True", f"condition {type}")
        return status.condition(type)

    def scale(self, replicas):
        result = virtualflow("scale", self.folder.path, replicas)
        assert result.returncode == 0, result.stderr

    def kill(self, *workers, number=signal.SIGKILL):
        pids = self.pids
        for worker in workers:
            os.kill(pids[worker], number)

    def kill_controller(self):
        self.controller.kill()
        self.controller.wait()

    def finish(self, code=0):
        """Lets the script end, and returns the last status."""
        self.slow(False)
        assert self.controller.wait(PATIENCE_SECONDS) == code, self.status.conditions
        return self.status

    def arm(self, point, worker="any", action="kill"):
        """Has the test script inject a fault, once, at one of the points in faults.py."""
        self.tell(f"{point}.{worker}", action)

    def tell(self, name, text):
        path = self.control / name
        path.with_suffix(".new").write_text(str(text))
        path.with_suffix(".new").rename(path)

    def wait_fired(self, point):
        """Returns the id of the worker in which the fault fired."""
        fired = wait_for(lambda: next(self.control.glob(f"fired.{point}.*"), None), f"the fault at {point}")
        fired.rename(fired.with_name(f"seen.{fired.name}"))
        return int(fired.suffix[1:])

    def notes(self, kind):
        """Returns what each worker has noted, by worker id."""
        paths = self.control.glob(f"notes.{kind}.*")
        return {int(path.suffix[1:]): [json.loads(line) for line in path.read_text().splitlines()] for path in paths}

    def log(self, worker):
        return (self.folder.logs / f"worker-{worker}.log").read_text(errors="replace")

    def events(self):
        return (self.folder.logs / "events.log").read_text()

    def logs(self):
        paths = [*self.path.glob("controller.log"), *sorted(self.folder.logs.glob("worker-*.log"))]
        return "\n".join(f"--- {path.name}\n{path.read_text(errors='replace')[-2500:]}" for path in paths)

    def destroy(self):
        if self.controller:
            self.kill_controller()
        for process in WorkerProcess.adopt_all(self.folder):
            process.remove()

    def _generation(self):
        try:
            return self.folder.store.read().metadata.generation
        except UserError:
            return 0
