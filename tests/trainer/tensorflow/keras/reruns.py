"""Running a script again on its own checkpoints, in one process, through the code that a worker resumes with."""

from types import SimpleNamespace

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import Killed
from virtualflow.core import runtime
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption, make_checkpoint
from virtualflow.core.checkpoint.store import Store
from virtualflow.core.checkpoint.trained_models import TrainedModels
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.output.output_copy import OutputCopy
from virtualflow.core.protocol.journal import Journal
from virtualflow_api.messages import Storage


class LoneWorker:
    """Takes the place of a job's only worker, with real checkpoints and no processes."""

    def __init__(self, folder, resume, version, stop_at):
        self.config = SimpleNamespace(listen="")
        self.reporter = Reporter(0, Clock())
        self._journal, self._store = Journal(), Store(Storage(folder=str(folder), resume=resume), 0)
        copy = OutputCopy(lambda: folder / "output", lambda: 0, is_shared=True)
        self.output = JobOutput(self._store, copy, self._journal, self.reporter, is_audited=False)
        self._resumption = Resumption(self._store, self._journal, self.reporter, lambda access: access(), self.output)
        self._trained_models = TrainedModels(self._journal)
        self._script, self._stop_at = {"script": str(version)}, stop_at
        self._resumption.refresh()

    def is_done_with(self, model):
        return False

    def is_chief(self):
        return True

    def checks_data(self, reads_weights):
        return self._resumption.checks_data(runtime.current().calls, reads_weights)

    def run(self, task):
        index, journal = runtime.current().calls, self._journal
        call = Call(index, task, self._trained_models.of(task.trained_model, index), self._script, journal.progress)
        saved = self._resumption.resume(call)
        if not journal.has_finished(index):
            task.prepare(lambda: saved and saved.data_position)
            if saved:
                self._resumption.load(call, saved)
            self._resumption.forget()
            self._take_part(call, SoloGroup(task.virtual_nodes, runtime.current().executor))
        return self._resumption.pass_call(call)

    def _take_part(self, call, group):
        call.begin(group)
        while not call.task.done:
            call.task.advance(group)
            call.iteration += 1
            call.observe()
            stops = call.progress.step == self._stop_at
            if stops or (call.trained_model is not None and call.task.needs_checkpoint):
                self._store.write(make_checkpoint(self._journal, call))
            if stops:
                raise Killed
        self._journal.append(call.finish(group, chief=0))
        call.finished_here = True
        self._store.write(make_checkpoint(self._journal))


def run(folder, script, resume="IfSame", version=1, stop_at=None):
    """`version` stands for the script's text. With `stop_at`, the job must get to that step, and stops there."""
    vf.init()
    runtime.current().worker = LoneWorker(folder, resume, version, stop_at)
    try:
        result = script()
    except Killed:
        return None
    finally:
        runtime.current().worker = None
    assert stop_at is None, f"the script ended before step {stop_at}"
    return result
