"""The process's one worker, and the door through which every `vf` call is run.

A back end's `init` calls `find_worker`, configures its framework, and then calls `start`.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from virtualflow.core import tracebacks
from virtualflow.core.audit.inspection import Inspector
from virtualflow.core.backend import Backend
from virtualflow.core.codec import Tree
from virtualflow.core.comm.heap import keep_freed_buffers
from virtualflow.core.data.cursor import DataCursor, SkippedCalls
from virtualflow.core.data.source import Source
from virtualflow.core.data.weight_reads import WeightReads
from virtualflow.core.errors import FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.interpreter import on_uncaught_exception
from virtualflow.core.open_call import OpenCall
from virtualflow.core.replay import Replayer
from virtualflow.core.state.live_answer import LiveAnswer
from virtualflow.core.state.tracked import TrackedObjects
from virtualflow.core.task import Task
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.messages import IDLE_DEVICES

log = logging.getLogger(__name__)


class Runtime:
    """What `vf.init()` has set up. Outside a job there is no worker, and each call runs in this process alone."""

    def __init__(self, backend: Backend, seed: int, worker: ElasticWorker | Replayer | None) -> None:
        self.seed = seed
        self.exact = backend.exact
        self.worker = worker
        self.executor = Executor(backend)
        self.virtual_nodes = worker.config.virtual_nodes if worker else None
        """The job's number of virtual nodes, or None outside a job."""
        self.global_batch_size = worker.config.global_batch_size if worker else None
        """The job's batch size, or None if it sets none."""
        self.probe = worker.probe if worker else None
        """What limits and observes the calls under `virtualflow check`. Otherwise it is None."""
        self.calls = 0
        """The index of the next `vf` call. Calls made inside another do not count."""
        self.busy = False
        """Whether a `vf` call is running. A call made then, from a callback, runs on this worker alone."""
        self.is_repeating = False
        """Whether the script is running code that the job has run already, on its way to where the group is."""
        self.has_trained = False
        self.tracked = TrackedObjects()
        self.skipped_calls = SkippedCalls()
        self.output: Path | None = None
        self.scratch: Path | None = None
        self._has_missed_setup = False
        """Whether this worker was not the chief before the first call, and has not been since."""
        self.weight_reads = WeightReads()

    def run(self, task: Task, virtual_nodes: int) -> Tree:
        """Runs a task to its end and returns its result, or the recorded one if the job is past this call."""
        with self._calling(task, virtual_nodes) as runner:
            return runner.run(task)

    @contextlib.contextmanager
    def open(self, task: Task, virtual_nodes: int) -> Iterator[OpenCall]:
        """Surrounds a call whose iterations are the body of the script's own loop."""
        with self._calling(task, virtual_nodes) as runner, runner.open(task) as call:
            yield call

    @contextlib.contextmanager
    def _calling(self, task: Task, virtual_nodes: int) -> Iterator[ElasticWorker | Replayer | SoloGroup]:
        if self.busy:
            yield SoloGroup(virtual_nodes, self.executor)
            return
        if not self.worker and (idleness := self.executor.idleness(range(virtual_nodes))):
            self.warn(IDLE_DEVICES, idleness)
        self.busy = True
        self.has_trained |= task.trained_model is not None
        try:
            yield self.worker or SoloGroup(virtual_nodes, self.executor)
        except Exception as error:
            self.calls += task.stop_for(error)  # Workers that pass such a call count it too.
            raise
        finally:
            self.busy = False
            self.weight_reads.end_call()
        self.calls += 1

    @property
    def inspector(self) -> Inspector | None:
        """What takes notes on the step under way in the script's own loop, if `virtualflow replay` has asked for it."""
        return self.worker.inspector if isinstance(self.worker, Replayer) else None

    def is_chief(self) -> bool:
        """Returns whether this worker is to run chief-only code now."""
        is_chief = not self.is_repeating and (self.worker.is_chief() if self.worker else True)
        if self.worker and not self.busy and not self.calls:
            self._has_missed_setup = not is_chief
        elif is_chief and self._has_missed_setup:
            self._has_missed_setup = False
            log.info(
                "now the chief, but it has skipped the chief-only code at the top of the script. It lacks whatever "
                "that code has made, such as an open file or a SummaryWriter, so make those where they are used."
            )
        return is_chief

    def cursor_over(self, sources: Mapping[str, Source]) -> DataCursor:
        """Returns the cursor for one call's sources, which are given by their roles."""
        return DataCursor(sources, self.skipped_calls, self.warn)

    def checks_data(self) -> bool:
        """Returns whether the next call's fingerprint covers its data's values. Ask before its step is traced."""
        if self.busy or not self.worker:
            return False
        return self.worker.checks_data(self.weight_reads.may_affect_next_call())

    def warn(self, reason: str, message: str) -> None:
        """Tells the job's owner, in the log and in the status. `reason` is one word in CamelCase."""
        if self.worker:
            self.worker.reporter.warn(reason, message)
        else:
            log.warning(message)

    def withdraw(self, reason: str) -> None:
        """Takes a warning back."""
        if self.worker:
            self.worker.reporter.withdraw(reason)


_runtime: Runtime | None = None


def current() -> Runtime:
    """Returns the runtime, or raises an error if the script has not called `vf.init()`."""
    if _runtime is None:
        raise FatalError("Call vf.init() at the top of the script, before any model or tensor is made.")
    return _runtime


def is_in_job() -> bool:
    """Returns whether this process is a job's worker. Before `vf.init()`, it is not."""
    return _runtime is not None and _runtime.worker is not None


def find_worker(exact: bool) -> ElasticWorker | Replayer | None:
    """Returns the worker that this process was started as, if any. From here on, errors reach the job's status."""
    if is_in_job():
        raise FatalError("vf.init() was called twice. In a job, call it once, at the top of the script.")
    worker = ElasticWorker.from_environment() or Replayer.from_environment()
    if _runtime is None:
        on_uncaught_exception(tracebacks.shorten)  # As the later hook, it runs before the worker records the error.
    if worker and worker.config.audit_steps and not exact:
        raise FatalError(
            "The job has audits, which compare bits, but the script has vf.init(exact=False). Remove one of the two."
        )
    if worker and worker.probe:
        worker.probe.wait_for_turn(worker.config.id)
    return worker


def shares_programs(worker: ElasticWorker | Replayer | None) -> bool:
    """Returns whether this worker is to pass on compiled programs. An audit needs each worker to compile its own."""
    return isinstance(worker, ElasticWorker) and not worker.config.audit_steps


def take_programs() -> None:
    """Gets what the group has compiled, if this is a newcomer. Call it before compiling. Only the first call waits."""
    if _runtime and isinstance(_runtime.worker, ElasticWorker):
        _runtime.worker.programs.take()


def start(backend: Backend, seed: int, worker: ElasticWorker | Replayer | None) -> Runtime:
    """Makes a configured back end the process's own, and starts the worker that `find_worker` has returned."""
    global _runtime
    _runtime = Runtime(backend, seed, worker)
    if isinstance(worker, ElasticWorker):
        keep_freed_buffers()
    if worker:
        worker.start(_runtime.executor)
    return _runtime


def is_chief() -> bool:
    """Whether this worker should write files here. Code under it runs at least once, though chiefs can change.

    In a callback or a loop, the others wait here until the chief is past that code, so that one can take its place.
    If you keep the result, as in `is_main = vf.is_chief()`, each `if is_main:` asks again.
    """
    return cast(bool, LiveAnswer(current().is_chief))


def worker_id() -> int:
    """This worker's number, which no other of the job has had, or 0 outside a job. Training must not depend on it."""
    worker = current().worker
    return worker.config.id if worker else 0
