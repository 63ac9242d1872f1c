"""`vf.evaluate`, which gives each virtual node whole batches in turn, and combines their means."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.rows.evaluation import measure
from virtualflow.backends.torch.state import arrays
from virtualflow.backends.torch.state.weights import named_buffers
from virtualflow.backends.torch.step.nodes import NodeContext, refusal
from virtualflow.backends.torch.step.side_effects import Pace, SideEffects, code_of
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import data_mismatch
from virtualflow.core.state.outside_variables import Reach
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Task
from virtualflow_api.messages import Progress

Function = Callable[[Any], Mapping[str, Any]]

_paces: dict[object, Pace] = {}
"""This keeps a pace for each function's code, so that its large objects are not read again in every call."""


def evaluate(function: Function, loader: DataLoader) -> dict[str, Any]:
    """Shares the batches among the workers. `function` returns a dict of means, and the result has them over all rows.

    `function` gets whole batches. It runs without gradients, and with its modules in evaluation mode. The result is the
    same on every worker, and holds floats, or arrays for means that have several elements.
    """
    if not callable(function):
        raise refusal(f"vf.evaluate takes a function that computes a batch's means, not a {type(function).__name__}.")
    if not isinstance(loader, DataLoader):
        raise refusal(
            f"vf.evaluate takes a vf.DataLoader, not a {type(loader).__qualname__} of {type(loader).__module__}."
        )
    job = runtime.current()

    def within_loop(stream: Stream) -> dict[str, Any]:
        with contextlib.closing(_Evaluation(function, loader, stream)) as task:
            while not task.done:
                task.advance(group := current.group_for(loader.virtual_nodes))
            return task.finish(group)

    if current.running:
        return current.running.evaluation(within_loop)
    with contextlib.closing(_Evaluation(function, loader, Stream((job.seed, job.calls, "evaluate")))) as task:
        return dict(job.run(task, loader.virtual_nodes))


class _Evaluation(Task):
    """An iteration takes one batch for each virtual node. Sums follow the batches' order, whoever has run them."""

    progress = Progress()

    def __init__(self, function: Function, loader: DataLoader, stream: Stream) -> None:
        self._function, self._loader, self._stream = function, loader, stream
        self._modules = _modules_of(function)
        pace = _paces.setdefault(code_of(function), Pace())
        pace.restart_if_cheap()
        self._effects = SideEffects({}, self._modules, pace)
        self._batches: Any = None
        self._nodes, self._read = range(0), 0
        self._first, self._is_done = 0, False
        self._sums: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.parts = {"sums": self}
        self.fingerprint = {"call": "evaluate", "function": getattr(function, "__name__", type(function).__name__)}
        if runtime.current().worker and not current.running:
            self.fingerprint |= {f"evaluation {key}": value for key, value in loader.fingerprint.items()}

    def save(self) -> Tree:
        return {"first": self._first, "done": self._is_done, "sums": dict(self._sums)}

    def load(self, saved: Tree) -> None:
        self._first, self._is_done, self._sums = saved["first"], saved["done"], dict(saved["sums"])

    @property
    def done(self) -> bool:
        return self._is_done

    def advance(self, group: Group) -> None:
        count, probe = self._loader.virtual_nodes, runtime.current().probe
        batches = self._next_batches(group.nodes)
        with self._evaluation_mode(), torch.no_grad():
            context = NodeContext(self._stream.at(self._first), self._effects.begin(self._function))

            def compute(node: int) -> Tree:
                if node >= len(batches):
                    return None
                context.seed(node, has_whole_batch=True)
                return batches[node].agreement, measure(self._function, batches[node])

            with context:
                results = group.gather(compute)
                self._effects.settle(lambda: compute(0))
        if [each[0] for each in results if each] != [batch.agreement for batch in batches]:
            raise data_mismatch("evaluation data differ")
        for _, means in filter(None, results):
            for name, (total, weight) in means.items():
                before = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = np.asarray(before[0] + total), before[1] + weight
        self._first += count
        self._is_done = results[-1] is None or bool(probe and self._first >= probe.steps)

    def finish(self, group: Group) -> Tree:
        with np.errstate(invalid="ignore"):
            means = {name: np.asarray((total / weight).sum(0)) for name, (total, weight) in self._sums.items()}
        return {name: mean.copy() if mean.ndim else float(mean) for name, mean in means.items()}

    def close(self) -> None:
        if self._batches:
            self._batches.close()
        self._batches = None

    def _next_batches(self, nodes: range) -> list[Batch]:
        """Returns this iteration's batches. The rows of those that are not this worker's are not loaded ahead."""
        count, self._nodes = self._loader.virtual_nodes, nodes
        if self._read > self._first:
            self.close()
        if not self._batches:
            self._batches = self._loader.whole_batches(
                self._stream, lambda index: index >= self._first and index % count in self._nodes
            )
            self._read = 0
        batches = list(itertools.islice(self._batches, self._first - self._read, self._first - self._read + count))
        self._read = self._first + count
        return batches

    @contextlib.contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        """A worker runs only some batches, so whatever the function leaves behind would set it apart from others."""
        modes = [(module, module.training) for module in self._modules.values()]
        before = self._buffers() if not self._first else {}
        for module, _ in modes:
            if module.training:
                module.eval()
        try:
            yield
        finally:
            for module, is_training in modes:
                if module.training != is_training:
                    module.train(is_training)
        if changed := [name for name, now in (self._buffers() if before else {}).items() if now != before.get(name)]:
            raise refusal(f"vf.evaluate's function changes {changed[0]}. It must only compute, in evaluation mode.")

    def _buffers(self) -> dict[str, str]:
        return {name: arrays.checksum(each) for name, each in named_buffers(self._modules, persistent=True)}


def _modules_of(function: Function) -> dict[str, torch.nn.Module]:
    """Returns the modules that the function can get at, with each before its own submodules."""
    reached = [(name, each) for name, each in Reach([function]).values.values() if isinstance(each, torch.nn.Module)]
    named = [*(current.running.model.modules.items() if current.running else ())]
    named += [inner for name, each in reached for inner in each.named_modules(prefix=name or type(each).__name__)]
    return dict({id(module): (name, module) for name, module in named}.values())
