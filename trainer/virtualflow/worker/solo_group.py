"""A worker by itself: plain `python train.py`, a group of one, or a `vf` call made inside a callback."""

from collections.abc import Callable, Sequence

from virtualflow.step.lanes import Lanes
from virtualflow.step.sums import Sums
from virtualflow.task import Task, Total, Tree
from virtualflow.worker.stopwatch import Stopwatch


class SoloGroup:
    size = 1
    rank = 0
    chief_rank = 0

    def __init__(self, virtual_nodes: int, lanes: Lanes) -> None:
        self.nodes = range(virtual_nodes)
        self.stopwatch = Stopwatch()
        self._lanes = lanes

    def sum(self, compute: Callable[[int], Sums], words: Sequence[int] = ()) -> Total:
        with self.stopwatch.timing("compute"):
            [sums] = self._lanes.sums(compute, self.nodes, len(self.nodes))
            self._lanes.finish()
        return Total(sums, [list(words)])

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return self._lanes.map(compute, self.nodes)

    def run(self, task: Task) -> Tree:
        task.prepare(lambda: None)
        task.begin(self)
        while not task.done:
            task.advance(self)
        return task.finish(self)
