"""`vf.epochs`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from virtualflow.backends.torch import gpu_setup
from virtualflow.backends.torch.data.positions import Positions
from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime
from virtualflow.core.streams import Stream
from virtualflow.core.task import Task
from virtualflow_api.messages import Progress


class _Loop(Task):
    def __init__(self, state: Sequence[Any]) -> None:
        roots = torch.nn.ModuleList(each for each in state if isinstance(each, torch.nn.Module))
        self.parameters, self.modules = dict(roots.named_parameters()), dict(roots.named_modules())
        self.notes: dict[str, Any] = {}
        self.fingerprint, self.parts = {"call": "epochs"}, {}
        self.positions = Positions(Stream((runtime.current().seed, runtime.current().calls, "data")))
        self.group: Any = None
        self.call: Any = None
        self.step = self._backwards = 0
        self.has_ended = False

    @property
    def done(self) -> bool:
        return self.has_ended

    @property
    def progress(self) -> Progress:
        return Progress(step=self.step)

    def next_iteration(self) -> None:
        self.step, self._backwards = self.step + bool(self._backwards), 0
        group = self.call.next_iteration()
        self.group = group if runtime.current().worker else None

    def read(self, loader: Any) -> Iterator[Any]:
        self.positions.restart("0")
        while True:
            self.next_iteration()
            if (batch := self.positions.read("0", loader, current.group_for(loader.virtual_nodes))) is None:
                return
            is_last = self.positions.consume("0")
            yield batch
            if is_last:
                return

    def next_stream(self) -> Stream:
        self._backwards += 1
        return Stream((runtime.current().seed, runtime.current().calls, "step", self.step, self._backwards - 1))

    def report(self, loss: torch.Tensor, rows: int, sums: Sequence[Any] = (), data: int = 0) -> None:
        pass


def epochs(n: int, state: Sequence[Any]) -> Iterator[int]:
    """Like `range(n)`. A newcomer starts in the epoch and at the batch where the group is."""
    job, loop = runtime.current(), _Loop(state)
    gpu_setup.follow(list(loop.parameters.values()))
    with job.open(loop, job.virtual_nodes or 1) as loop.call:
        current.running = loop
        try:
            for epoch in range(n):
                loop.next_iteration()
                yield epoch
        except GeneratorExit:
            pass
        finally:
            current.running, loop.has_ended = None, True
