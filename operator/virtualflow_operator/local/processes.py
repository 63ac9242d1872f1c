"""Workers as processes. Each has a record in the job's folder, so that a later `virtualflow run` can adopt it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from virtualflow_api.model import Model
from virtualflow_operator.local.folder import JobFolder, write_whole
from virtualflow_operator.reconcile.view import Exit, Worker

LOG_TAIL_BYTES = 2048


class ProcessRecord(Model):
    id: int
    pid: int
    started: float
    """With the pid, this tells the process from a later one that has the same number."""
    template: str
    address: str
    gpu: str | None = None
    group: str = ""


class WorkerProcess:
    def __init__(self, folder: JobFolder, record: ProcessRecord, child: subprocess.Popen[bytes] | None = None) -> None:
        self.record = record
        self._folder = folder
        self._child = child
        self._exit: Exit | None = None

    @classmethod
    def start(
        cls, folder: JobFolder, record: ProcessRecord, container: dict[str, Any], ours: dict[str, str]
    ) -> "WorkerProcess":
        command, environment = launch_settings(container)
        with log_path(folder, record.id).open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only the controller, which then checkpoints the job.
            child = subprocess.Popen(
                command,
                env=environment | ours,
                cwd=container.get("workingDir"),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        record = record.model_copy(update={"pid": child.pid, "started": _start_since_boot(psutil.Process(child.pid))})
        write_whole(folder.workers / f"{record.id}.json", record.to_json())
        return cls(folder, record, child)

    @classmethod
    def adopt_all(cls, folder: JobFolder) -> list["WorkerProcess"]:
        return [
            cls(folder, ProcessRecord.model_validate_json(path.read_bytes())) for path in folder.workers.glob("*.json")
        ]

    def observe(self) -> Worker:
        if not self._exit and not self._is_alive():
            code = self._child.returncode if self._child else None
            self._exit = Exit(128 - code if code and code < 0 else code, self._last_words(code))
            if self._child:
                self._kill_group()
        record = self.record
        return Worker(record.id, record.template, record.address, self._exit, pid=record.pid, group=record.group)

    def remove(self) -> None:
        """Kills the process and whatever it started, and keeps only its log."""
        if self._is_alive():
            self._kill_group()
        if self._child:
            self._child.wait()
        shutil.rmtree(self.record.address, ignore_errors=True)
        outcome_path(self._folder, self.record.id).unlink(missing_ok=True)
        (self._folder.workers / f"{self.record.id}.json").unlink(missing_ok=True)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.record.pid, signal.SIGKILL)

    def _is_alive(self) -> bool:
        if self._child:
            return self._child.poll() is None
        try:
            process = psutil.Process(self.record.pid)
            return (
                abs(_start_since_boot(process) - self.record.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return False

    def _last_words(self, code: int | None) -> str:
        with contextlib.suppress(FileNotFoundError):
            return outcome_path(self._folder, self.record.id).read_text(encoding="utf-8", errors="replace")
        with contextlib.suppress(FileNotFoundError), log_path(self._folder, self.record.id).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return "" if code == -signal.SIGKILL else log.read().decode(errors="replace")
        return ""


def launch_settings(container: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """A container's command line and environment, as the kubelet would make them, on top of this process's."""
    own: dict[str, str] = {}
    for variable in container.get("env") or []:
        name = variable["name"]
        own[name] = os.environ[name] if "valueFrom" in variable else _expand(variable.get("value") or "", own)
    # So that `python` is the one that has VirtualFlow, even if its environment was not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    defaults = {"PYTHONUNBUFFERED": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    command = [_expand(word, own) for word in [*container["command"], *(container.get("args") or [])]]
    return command, {**defaults, **os.environ, "PATH": path, **own}


def log_path(folder: JobFolder, worker: int) -> Path:
    return folder.logs / f"worker-{worker}.log"


def outcome_path(folder: JobFolder, worker: int) -> Path:
    return folder.workers / f"{worker}.outcome"


def _expand(text: str, variables: Mapping[str, str]) -> str:
    return re.sub(r"\$\$|\$\(([^)]+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def _start_since_boot(process: psutil.Process) -> float:
    """When a process started, counted from boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()
