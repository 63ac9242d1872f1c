"""Runs workers as processes. Each has a record in the job's folder, so that a later `virtualflow run` can adopt it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from virtualflow_api.atomic_file import write_private_text
from virtualflow_api.messages import MAX_OUTCOME_BYTES, Port
from virtualflow_api.model import Model
from virtualflow_cli.local import log_relay
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.launch import launch_settings
from virtualflow_cli.local.warm.client import ForkedProcess, WarmStarts
from virtualflow_operator.reconcile.view import Exit, Worker

ABANDONED_SECONDS = 60
LOG_TAIL_BYTES = 2048
RELAY_SECONDS = 1
# A Unix socket's path holds about 100 bytes, which rules out the job's folder and some temporary ones.
MAX_SOCKET_PARENT = 60


class ProcessRecord(Model):
    """What the job's folder keeps of a worker, which is enough to find its process again."""

    id: int
    pid: int
    started: float
    """With the pid, this tells the process from a later one that has the same number."""
    template: str
    address: str
    gpu: str | None = None
    group: str = ""


class WorkerProcess:
    """A worker's process, which this process has either started or adopted from its record."""

    def __init__(
        self,
        folder: JobFolder,
        record: ProcessRecord,
        child: subprocess.Popen[bytes] | ForkedProcess | None = None,
        relay: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.record = record
        self._folder = folder
        self._child = child
        self._relay = relay
        self._exit: Exit | None = None
        self._is_recorded = child is None
        self._handing_over: psutil.Process | None = None

    @classmethod
    async def start(
        cls, folder: JobFolder, record: ProcessRecord, container: dict[str, Any], ours: dict[str, str], warm: WarmStarts
    ) -> "WorkerProcess":
        """Starts the container's command with the variables `ours` added, and a relay for its output."""
        command, environment = launch_settings(container)
        environment |= ours
        directory = os.path.abspath(container.get("workingDir") or "")
        fork = await warm.prepare(command, directory, environment)
        # Both get sessions of their own, so that Ctrl-C reaches only the controller, which then checkpoints the job.
        reader, writer = os.pipe()
        with open(reader, "rb") as source, open(writer, "wb") as log, open(os.devnull, "r+b") as nothing:
            relay = subprocess.Popen(
                [sys.executable, "-IS", log_relay.__file__, log_path(folder, record.id), str(LOG_TAIL_BYTES)],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            with contextlib.suppress(OSError):
                log_path(folder, record.id).touch()
            try:
                child = (fork and fork([nothing.fileno(), writer, writer])) or subprocess.Popen(
                    command,
                    env=environment,
                    cwd=directory,
                    stdin=nothing,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError:
                log.close()
                relay.communicate()
                raise
        record = record.model_copy(update={"pid": child.pid})
        with contextlib.suppress(psutil.NoSuchProcess):  # A fork may have ended already.
            record.started = _start_since_boot(psutil.Process(child.pid))
        process = cls(folder, record, child, relay)
        process._write_record()
        return process

    @classmethod
    def adopt_all(cls, folder: JobFolder) -> list["WorkerProcess"]:
        processes = []
        for path in folder.workers.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # A runner has just removed it.
                processes.append(cls(folder, ProcessRecord.model_validate_json(path.read_bytes())))
        return processes

    def observe(self) -> Worker:
        """Returns the worker as the control loop sees it, with its exit code and last words if it has ended."""
        self._write_record()
        if not self._exit and not self._is_alive() and not self._outlives_its_shell():
            code = self._child.returncode if self._child else None
            if self._child:
                self._kill_group()
            self._exit = Exit(128 - code if code and code < 0 else code, self._last_words(code))
        record = self.record
        node = node_of(record.gpu)
        return Worker(
            record.id, record.template, record.address, self._exit, pid=record.pid, group=record.group, node=node
        )

    def terminate(self) -> None:
        """Sends the trainer SIGTERM, on which it writes a checkpoint and exits without help from the control loop."""
        if self._is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(trainer.pid if (trainer := self._find_trainer()) else self.record.pid, signal.SIGTERM)

    def remove(self) -> None:
        """Kills the process and whatever it started, and keeps only its log."""
        if self._is_alive() or (self._handing_over and self._handing_over.is_running()):
            self._kill_group()
        if self._child:
            self._child.wait()
        self._finish_log()
        shutil.rmtree(self.record.address, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._record_path.unlink()

    @property
    def _record_path(self) -> Path:
        return self._folder.workers / f"{self.record.id}.json"

    def _write_record(self) -> None:
        """Writes the record if that is still to do. On a full disk the worker runs without one, until there is room."""
        if not self._is_recorded:
            with contextlib.suppress(OSError):
                write_private_text(self._record_path, self.record.to_json())
                self._is_recorded = True

    def _finish_log(self) -> bytes:
        """Waits for the last output to reach the log. Returns the end of the output if that did not fit."""
        relay, self._relay = self._relay, None
        with contextlib.suppress(subprocess.TimeoutExpired):  # A daemon that the script started may still print.
            return relay.communicate(timeout=RELAY_SECONDS)[0] if relay else b""
        return b""

    def _outlives_its_shell(self) -> bool:
        """Returns whether the trainer still runs after a SIGTERM has killed the shell that started it.

        `sh -c` does not pass the signal on. This sends it to the trainer, which may then hand over.
        """
        with contextlib.suppress(psutil.Error):
            terminated = self._child and self._child.returncode == -signal.SIGTERM
            if terminated and not self._handing_over and (trainer := self._find_trainer()):
                self._handing_over = trainer
                trainer.terminate()
            trainer = self._handing_over
            return trainer is not None and trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE
        return False

    def _find_trainer(self) -> psutil.Process | None:
        """Returns the oldest of the command's processes that has the agent's socket, which children may inherit."""
        agent, found = f"{self.record.address}/{Port.AGENT}", []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.record.pid:
                    process = psutil.Process(pid)
                    if any(str(connection.laddr) == agent for connection in process.net_connections("unix")):
                        found.append((process.create_time(), pid, process))
        return min(found)[2] if found else None

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.record.pid, signal.SIGKILL)

    def _is_alive(self) -> bool:
        if self._child:
            is_running = self._child.poll() is None
            if not (isinstance(self._child, ForkedProcess) and self._child.is_orphan):
                return is_running
        try:
            process = psutil.Process(self.record.pid)
            return (
                abs(_start_since_boot(process) - self.record.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return False

    def _last_words(self, code: int | None) -> str:
        """Returns the outcome that the worker wrote, or else the end of its output."""
        tail = self._finish_log()
        with contextlib.suppress(OSError):
            if outcome := outcome_path(self.record.address).read_text(encoding="utf-8", errors="replace").strip():
                return outcome
        with contextlib.suppress(OSError), log_path(self._folder, self.record.id).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            tail = tail or log.read()
        return "" if code == -signal.SIGKILL else tail.decode(errors="replace")


def make_address() -> str:
    """Makes a worker's private folder, for its sockets and its outcome, on the first disk with room for that."""
    failure = OSError()
    for parent in (os.environ.get("TMPDIR"), os.environ.get("TEMP"), os.environ.get("TMP"), "/tmp", "/dev/shm"):
        if not parent or len(parent := os.path.abspath(parent)) > MAX_SOCKET_PARENT:
            continue
        try:
            with contextlib.ExitStack() as undo:
                address = tempfile.mkdtemp(prefix="virtualflow-", dir=parent)
                undo.callback(shutil.rmtree, address)
                outcome_path(address).write_text(" " * MAX_OUTCOME_BYTES)  # The disk may be full by the time it ends.
                undo.pop_all()
            return address
        except OSError as error:
            failure = error
    raise failure


def log_path(folder: JobFolder, worker: int) -> Path:
    return folder.logs / f"worker-{worker}.log"


def node_of(gpu: str | None) -> str | None:
    """Returns the name under which a GPU counts as a node, so that workers can be kept off a faulty one."""
    return f"gpu-{gpu}" if gpu else None


def outcome_path(address: str) -> Path:
    return Path(address, "outcome")


def _start_since_boot(process: psutil.Process) -> float:
    """Returns when a process started, counted from boot, so that setting the clock does not change it."""
    return process.create_time() - psutil.boot_time()
