"""Faults of a job, acted out in one process: workers that replace each other, and exchanges that are interrupted."""

import keras
import pytest

import virtualflow as vf
from virtualflow.core import codec, runtime
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.task import Interrupted


@pytest.fixture(autouse=True)
def fresh_runtime():
    vf.init()
    yield
    keras.config.set_dtype_policy("float32")


def through_codec(tree):
    return codec.from_bytes(codec.to_bytes(tree))


def saved_parts(task):
    return through_codec({name: part.save() for name, part in task.parts.items()})


def load_parts(task, saved):
    for name, part in task.parts.items():
        part.load(saved[name])


class Killed(BaseException):
    """Ends a run of the script at once, as the death of its worker would."""

    pass


class Relay:
    """Runs a script on workers that take over from each other.

    After each of the given iterations the worker is killed. The next one runs the script from the top, as a newcomer
    that has only the saved state.
    """

    def __init__(self, *iterations):
        self.kills = list(iterations)
        self.runs = 0
        self.parts = None
        self._iterations = 0
        self._records = []
        self._data_position = None

    def __call__(self, script):
        while True:
            vf.init()
            job = runtime.current()
            alone = job.run
            job.run = lambda task, nodes, job=job, alone=alone: (alone if job.busy else self._run)(task, nodes)
            self.runs += 1
            try:
                result = script()
            except Killed:
                continue
            assert not self.kills, f"the script ended after {self._iterations} iterations"
            return result

    def _run(self, task, virtual_nodes):
        job = runtime.current()
        job.busy = True
        if job.calls == len(self._records):
            self._take_part(task, SoloGroup(virtual_nodes, job.executor))
        elif kept := self._records[job.calls]["parts"]:
            load_parts(task, kept)
        else:
            for name, saved in self._records[job.calls]["script_parts"].items():
                task.parts[name].load(saved)
        record = self._records[job.calls]
        assert dict(task.fingerprint) == record["fingerprint"]
        job.busy, job.calls = False, job.calls + 1
        return record["result"]

    def _take_part(self, task, group):
        task.prepare(lambda: self._data_position)
        if self._data_position:
            load_parts(task, self.parts)
        task.begin(group)
        try:
            self._advance(task, group)
            result = task.finish(group)
        except Exception as error:
            if task.stop_for(error):
                self._keep(task, task.finish(group))
                runtime.current().busy = False
                runtime.current().calls += 1
            raise
        self._keep(task, result)

    def _advance(self, task, group):
        while not task.done:
            task.advance(group)
            self._iterations += 1
            if self.kills[:1] == [self._iterations]:
                self.kills.pop(0)
                self.parts, self._data_position = saved_parts(task), through_codec(task.data_position)
                raise Killed

    def _keep(self, task, result):
        result = through_codec(result)
        self.parts, self._data_position = saved_parts(task), None
        if task.trained_model is not None:
            for record in self._records:
                record["parts"] = None
        kept = None if task.trained_model is None else self.parts
        record = {"result": result, "parts": kept, "fingerprint": dict(task.fingerprint)}
        self._records.append(record | {"script_parts": {name: self.parts[name] for name in task.script_parts}})


class Flaky(SoloGroup):
    """Interrupts each exchange of an iteration once, so that the iteration is run again until all have passed."""

    interruptions = 0

    def sum(self, *arguments):
        total = super().sum(*arguments)
        self._exchange += 1
        if self._exchange > self._passed:
            self._passed += 1
            Flaky.interruptions += 1
            raise Interrupted
        return total

    def run(self, task):
        task.prepare(lambda: None)
        task.begin(self)
        self._passed = 0
        while not task.done:
            self._exchange = 0
            try:
                task.advance(self)
                self._passed = 0
            except Interrupted:
                continue
        return task.finish(self)


def run_in(group_class, script):
    """Runs a script whose calls all use this subclass of `SoloGroup`."""
    vf.init()
    job = runtime.current()

    def run(task, virtual_nodes):
        result = group_class(virtual_nodes, job.executor).run(task)
        job.calls += 1
        return result

    job.run = run
    return script()
