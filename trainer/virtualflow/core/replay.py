"""The script's process in `virtualflow replay`. It takes a worker's place, alone, and only reads the job's storage."""

import logging
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from virtualflow.core.audit.inspection import Inspector
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption
from virtualflow.core.checkpoint.step_records import Block, StepFiles, block_of, differ, other_data
from virtualflow.core.checkpoint.store import Store, read_newest
from virtualflow.core.checkpoint.trained_models import TrainedModels
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.open_call import Iterations, OpenCall, run_to_end
from virtualflow.core.protocol import fingerprint
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.replay_messages import (
    FINDINGS,
    REPLAY_VARIABLE,
    STEPS_TAKEN,
    Findings,
    RecordCheck,
    ReplayRequest,
    StepInspection,
)
from virtualflow.core.storage.folder import fetch_missing
from virtualflow.core.storage.retry import StorageRetry
from virtualflow.core.task import Task
from virtualflow_api.messages import Storage, WorkerConfig

log = logging.getLogger(__name__)

TELL_SECONDS = 10


class Replayer:
    """Stands where an `ElasticWorker` would, and runs the script from a checkpoint up to the requested step."""

    probe = output = None

    def __init__(self, request: ReplayRequest) -> None:
        self.request = request
        storage = Storage(folder=request.storage)
        self.config = WorkerConfig(
            id=0,
            virtual_nodes=request.virtual_nodes,
            global_batch_size=request.global_batch_size,
            engine="zeromq",
            storage=storage,
            outcome_path="",
        )
        self._clock, self._journal, self._store = Clock(), Journal(), Store(storage, 0)
        self.reporter = Reporter(0, self._clock)
        retrying = StorageRetry(request.storage, self._clock, self.reporter)
        self._resumption = Resumption(self._store, self._journal, self.reporter, retrying, compares=False)
        self._trained_models = TrainedModels(self._journal)
        self._script = fingerprint.of_script()
        self._record, self._block = StepFiles(self._store.folder), (-1, Block({}, []))
        self._found = RecordCheck()
        self.inspector: Inspector | None = None
        """While the body of the script's own loop runs the requested step, what takes the back end's notes on it."""
        self._calls = 0
        self._told = self._clock.now()

    @classmethod
    def from_environment(cls) -> "Replayer | None":
        text = os.environ.pop(REPLAY_VARIABLE, "")
        return cls(ReplayRequest.model_validate_json(text)) if text else None

    def start(self, executor: Executor) -> None:
        self._executor, self._numerics = executor, executor.backend.numerics
        (self.request.scratch / STEPS_TAKEN).write_text("0")
        if self.request.checkpoint:
            checkpoint = read_newest(self._store.folder / "checkpoints", log.warning, [self.request.checkpoint])
            self._resumption.take(checkpoint, self._store.folder)
            self._found.from_step = checkpoint["step"]

    def is_chief(self) -> bool:
        """A replay is never the chief, since the job has run its chief-only code and its files must stay."""
        return False

    def is_done_with(self, model: object) -> bool:
        return False

    def checks_data(self, reads_weights: bool) -> bool:
        """A replay compares each step's batch with the job's record instead."""
        return False

    def open_output(self) -> Path:
        (path := self.request.scratch / "output").mkdir()
        fetch_missing(self._store.folder / "output", path)
        return path

    def run(self, task: Task) -> Tree:
        return run_to_end(task, self._iterations(task, can_rewind=True))

    def open(self, task: Task) -> OpenCall:
        return OpenCall(self._iterations(task, can_rewind=False))

    def _iterations(self, task: Task, can_rewind: bool) -> Iterations[Tree]:
        index, journal, script = self._calls, self._journal, self._script | fingerprint.of_modules()
        call = Call(index, task, self._trained_models.of(task.trained_model, index), script, journal.progress)
        call.can_rewind = can_rewind
        self._calls += 1
        saved = self._resumption.resume(call)
        if journal.has_finished(index):
            (self.request.scratch / STEPS_TAKEN).write_text(str(journal.progress.step))
            return self._resumption.pass_call(call)
        task.prepare(lambda: saved and saved.data_position)
        if saved:
            call.load(saved.state)
        group = SoloGroup(self.config.virtual_nodes, self._executor)
        group.chief_rank = 1
        call.observe()
        call.begin(group)
        try:
            while not task.done:
                yield from self._iteration(call, group)
            return self._finish(call, group)
        except Exception as error:
            if task.stop_for(error):
                self._finish(call, group)
            raise

    def _finish(self, call: Call, group: SoloGroup) -> Tree:
        self._journal.append(record := call.finish(group, chief=None))
        (self.request.scratch / STEPS_TAKEN).write_text(str(call.progress.step))
        return record.result

    def _iteration(self, call: Call, group: SoloGroup) -> Iterations[None]:
        task, step = call.task, self.request.step
        is_next, found = call.trained_model is not None and call.progress.step + 1 == step, None
        if is_next and not call.can_rewind:
            found = yield from self._inspect_body(call, group)
        elif is_next and task.trains_next:
            found = task.inspect_step(group, self.request.save_in)
        else:
            yield group
        call.observe()
        self._compare(call)
        if found and (call.progress.step == step or any(node.error for node in found["virtual_nodes"])):
            self._end(call, found)
        if self._clock.now() - self._told > TELL_SECONDS:
            self._told = self._clock.now()
            log.info(f"at step {call.progress.step}, on the way to step {step}")

    def _inspect_body(self, call: Call, group: SoloGroup) -> Iterations[dict[str, Any]]:
        self.inspector = inspector = Inspector(self.config.virtual_nodes, self.request.save_in)
        epoch = {"epoch": call.task.epoch + 1}
        try:
            # A node's error ends the process on the spot, since the script could catch it on its way up.
            yield inspector.around(group, lambda: self._end(call, epoch | inspector.findings()))
        finally:
            self.inspector = None
        return epoch | inspector.findings()

    def _compare(self, call: Call) -> None:
        found = self._found
        for ours in call.take_step_records():
            if self._block[0] != (number := block_of(ours.step)):
                self._block = number, self._record.read(number)
            if not (theirs := self._block[1].records.get(ours.step)):
                continue
            found.compared_steps += 1
            found.is_recorded = ours.step == self.request.step
            if found.first_other_step is None and differ(ours, theirs):
                found.first_other_step, found.other_data = ours.step, other_data(ours, theirs)
            if (found.first_other_step or self.request.step) == ours.step:
                self._compare_notes(call, ours.step)

    def _compare_notes(self, call: Call, step: int) -> None:
        if note := self._block[1].note_at(step):
            self._found.other_settings = fingerprint.differences(call.fingerprint, note.fingerprint)
            self._found.other_numerics = fingerprint.differences(self._numerics(), note.numerics)

    def _end(self, call: Call, found: dict[str, Any]) -> NoReturn:
        """Writes the findings and exits at once, since neither the rest of the script nor its `finally` may run."""
        findings = Findings(inspection=StepInspection(call=call.index + 1, **found), check=self._found)
        (self.request.scratch / FINDINGS).write_text(findings.model_dump_json(), encoding="utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
