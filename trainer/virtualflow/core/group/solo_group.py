"""A worker by itself: plain `python train.py`, a group of one, or a `vf` call made inside another."""

from collections.abc import Callable, Sequence

from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.stopwatch import Stopwatch
from virtualflow.core.open_call import Iterations, OpenCall, run_to_end
from virtualflow.core.task import NO_OVERLAP, Overlap, Summands, Task, Total


class SoloGroup:
    """A group whose only member runs all virtual nodes, so that its exchanges cannot break."""

    size = 1
    rank = 0
    chief_rank = 0
    engine = None
    superseded = False

    def __init__(self, virtual_nodes: int, executor: Executor, clock: Clock | None = None) -> None:
        """Only a job's worker has a `clock`, and reports its timings."""
        self.nodes = range(virtual_nodes)
        # Once the host has waited for a GPU, that stands idle until the update has been launched.
        self.stopwatch = Stopwatch(clock or Clock(), samples=executor.has_gpus)
        self._is_timed = clock is not None
        self._executor = executor

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        with self.stopwatch.timing("compute"):
            [sums] = self._executor.sums(compute, self.nodes, len(self.nodes), in_place=overlap.in_place)
            if self._is_timed and self.stopwatch.is_measuring:
                self._executor.finish()
        return Total(sums, [list(words)])

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return self._executor.map(compute, self.nodes)

    def run(self, task: Task) -> Tree:
        """Runs a task to its end, with no job around it, and returns its result."""
        return run_to_end(task, self._iterations(task))

    def open(self, task: Task) -> OpenCall:
        """Opens a call with no job around it, whose iterations the caller runs."""
        return OpenCall(self._iterations(task))

    def _iterations(self, task: Task) -> Iterations[Tree]:
        task.prepare(lambda: None)
        task.begin(self)
        while not task.done:
            yield self
            task.multi_step()
        return task.finish(self)
