"""A job's resizes, acted out in one process. Each run of the script is a worker that is given another's state."""

import gc
from types import SimpleNamespace
from unittest.mock import Mock

import torch

import virtualflow.torch as vf
from virtualflow.backends.torch.loop import current
from virtualflow.core import codec, runtime
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.open_call import OpenCall, run_to_end

VIRTUAL_NODES = 2
_data = torch.Generator().manual_seed(0)
X, Y = torch.randn(14, 3, generator=_data), torch.randn(14, 1, generator=_data)
DATA = torch.utils.data.TensorDataset(X, Y)


def saved_parts(task):
    return codec.from_bytes(codec.to_bytes({name: part.save() for name, part in task.parts.items()}))


class Worker:
    """Stands in for an `ElasticWorker`. At `moves_at`, a call and an iteration, it is moved to the job's `target`."""

    def __init__(self, job=None, moves_at=None, target=None, probe=None):
        self.config, self.reporter, self.probe = SimpleNamespace(id=0), Mock(), probe
        self.job, self.moves_at, self.target = job, moves_at, target
        self.states, self.results, self.tasks, self.progress = {}, [], [], []

    def __call__(self, script):
        current.running = None
        gc.freeze()  # A worker scans all objects when it joins, and a real one does that only once.
        vf.init()
        here = runtime.current()
        here.worker, here.virtual_nodes = self, VIRTUAL_NODES
        try:
            self.returned = script()
        finally:
            here.worker = None
        return self

    def is_chief(self):
        return True

    def open(self, task):
        return OpenCall(self._iterations(task))

    def run(self, task):
        return run_to_end(task, self._iterations(task))

    def _iterations(self, task):
        call, iteration, group = len(self.results), 0, SoloGroup(VIRTUAL_NODES, runtime.current().executor)
        self.tasks.append(task)
        try:
            while True:
                if self.job and self.moves_at <= (call, iteration) < self.target:
                    if call < self.target[0]:
                        self._load(task, self.job.states[call, "end"])
                        self.results.append(self.job.results[call])
                        return self.results[-1]
                    iteration = self.target[1]
                    self._load(task, self.job.states[self.target])
                if task.done:
                    return self._finish(task, group)
                if not self.job:
                    self.states[call, iteration] = saved_parts(task)
                    self.progress.append((task.progress, task.trains_next))
                yield group
                iteration += 1
        except Exception as error:
            if task.stop_for(error):
                self._finish(task, group)
            raise

    def _load(self, task, saved):
        for name, part in task.parts.items():
            part.load(saved[name])

    def _finish(self, task, group):
        self.results.append(task.finish(group))
        self.states[len(self.results) - 1, "end"] = saved_parts(task)
        return self.results[-1]

    @property
    def places(self):
        """Each call and iteration, and then the script's end."""
        return [*(place for place in self.states if place[1] != "end"), (len(self.results), 0)]


def equal_everywhere(script, jumps=()):
    """Checks that a newcomer at any place returns what the job does, and so does a worker that jumps so many places."""
    job = Worker()(script)
    places = job.places
    moves = [(places[0], target) for target in places[1:]]
    moves += [move for jump in jumps for move in zip(places[1:], places[1 + jump :], strict=False)]
    for moves_at, target in moves:
        assert Worker(job, moves_at, target)(script).returned == job.returned, (moves_at, target)
    return job
