"""Runs a script briefly as a local job, and collects the hashes of its state after each iteration."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from virtualflow.core.worker.probe import PROBE_VARIABLE, Observation, Probe
from virtualflow_api.status import JobStatus, Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import WorkerProcess

MAX_COPIED_MEGABYTES = 500
_SCRIPTS_NODES = re.compile(r"The script has virtual_nodes=(\d+), but the job has")
_NO_WARNINGS = ("Complete", "Failed", "WorkersReady", "WorkerRefused", "Slow", "CatchingUp")


@dataclass(frozen=True)
class ShortRun:
    """What one run showed: its state after each iteration, why it failed if it did, and the job's warnings."""

    observations: list[Observation]
    failure: str | None
    warnings: list[str]


@dataclass
class ScriptRunner:
    """Runs a script as a local job, with each call cut to `epochs` and `steps`. Each run replaces `directory`."""

    command: Sequence[str]
    directory: Path
    virtual_nodes: int | None
    """If the user gave no number, this is None until the script has named its own."""
    epochs: int
    steps: int
    in_place: bool

    def run_undisturbed(self) -> ShortRun:
        """Runs the script on one worker. Raises `UserError` if that fails, since nothing can be checked then."""
        run = self.run([])
        if self.virtual_nodes is None and (said := _SCRIPTS_NODES.search(run.failure or "")):
            self.virtual_nodes = int(said[1])
            run = self.run([])
        if run.failure:
            raise UserError(
                f"The script fails even undisturbed, so it cannot be checked: {run.failure}\nIt was cut to "
                f"{self.epochs} epochs of {self.steps} steps (--epochs, --steps)"
                + ("." if self.in_place else ", and ran in a copy of this folder (--in-place).")
            )
        return run

    def run(self, takeovers: list[tuple[int, int]]) -> ShortRun:
        """Runs the script, with a new worker taking over at each (call, iteration) in `takeovers`.

        Every run has the same paths, since a script may keep them in its state.
        """
        nodes = 2 if self.virtual_nodes is None else self.virtual_nodes
        if nodes < 2:
            raise UserError(f"With {nodes} virtual node no second worker can join. Use at least 2.")
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir()
        probe = Probe(folder=self.directory, epochs=self.epochs, steps=self.steps, takeovers=takeovers)
        folder, log = JobFolder(self.directory / "run"), self.directory / "runner.log"
        flags = ["--dir", folder.path, "--replicas", 2 if takeovers else 1, "--virtual-nodes", nodes]
        with log.open("wb") as errors:
            runner = subprocess.Popen(
                [sys.executable, "-m", "virtualflow_cli", "run", *map(str, flags), "--", *self.command],
                cwd=None if self.in_place else _copy_working_folder(self.directory / "files"),
                env=os.environ | {PROBE_VARIABLE: probe.model_dump_json()},
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
        try:
            status = _follow(runner, folder)
        finally:
            runner.kill()
            runner.wait()
            for process in WorkerProcess.adopt_all(folder):
                process.remove()
        failure = None if status.phase == Phase.SUCCEEDED else _failure(status) or log.read_text(errors="replace")
        warnings = [c.message for c in status.conditions if c.status == "True" and c.type not in _NO_WARNINGS]
        return ShortRun(self._observations(), failure, warnings)

    def _observations(self) -> list[Observation]:
        lines = [line for path in self.directory.glob("*.jsonl") for line in path.read_bytes().split(b"\n")[:-1]]
        return sorted(
            map(Observation.model_validate_json, lines), key=lambda seen: (seen.call, seen.iteration, seen.worker)
        )


def _follow(runner: subprocess.Popen[bytes], folder: JobFolder) -> JobStatus:
    """Returns the status once the job has ended, or first has a failure that it would retry."""
    status, stalled = JobStatus(), False
    while True:
        ended = runner.poll() is not None
        with contextlib.suppress(UserError):  # The job may not have been written yet.
            status = folder.store.read().status
        if ended or _failure(status):
            return status
        if not stalled and (stall := status.condition("NoProgress")):
            stalled = True
            print(f"Still waiting. {stall.message}", flush=True)
        time.sleep(0.1)


def _failure(status: JobStatus) -> str | None:
    failed = (c.message for c in status.conditions if c.type == "Failed" or c.reason == "CannotStart")
    return status.last_failure or next(failed, None)


def _copy_working_folder(parent: Path) -> Path:
    """Copies the working folder, so that a barely trained model overwrites none that was saved there.

    What lies beside the folder is linked, so that paths such as ../data still work.
    """
    here, copied = Path.cwd(), 0
    copy = parent / (here.name or "root")
    copy.mkdir(parents=True)

    def copy_file(source: str, target: str) -> None:
        nonlocal copied
        if (copied := copied + os.path.getsize(source)) > MAX_COPIED_MEGABYTES * 1e6:
            raise UserError(
                f"The script runs in a copy of this folder, which holds over {MAX_COPIED_MEGABYTES} MB. With "
                "--in-place it runs here, and whatever it saves overwrites your files."
            )
        if os.path.isfile(source):
            shutil.copy2(source, target)

    def link_tools(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        linked = [p for p in paths if p.name == ".git" or (p / "pyvenv.cfg").exists() or p == parent.parent.parent]
        (target := copy / Path(folder).relative_to(here)).mkdir(exist_ok=True)
        for path in linked:
            (target / path.name).symlink_to(path)
        return [path.name for path in linked]

    shutil.copytree(here, copy, symlinks=True, ignore=link_tools, copy_function=copy_file, dirs_exist_ok=True)
    with contextlib.suppress(PermissionError):
        for sibling in here.parent.iterdir():
            if sibling.name != copy.name:
                (parent / sibling.name).symlink_to(sibling)
    return copy
