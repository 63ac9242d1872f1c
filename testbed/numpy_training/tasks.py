"""Fitting and scoring a linear model, as `Task`s. Shuffling, dropout and momentum make any slip change the bits."""

import functools
import hashlib
from collections.abc import Callable

import numpy as np

from virtualflow.core.codec import Tree
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.task import Group, Summands, Task
from virtualflow_api.messages import Progress

EXAMPLES = 53
FEATURES = 6
BATCH = 12
STEPS_PER_EPOCH = -(-EXAMPLES // BATCH)

Device = Callable[[np.ndarray], np.ndarray]

_data = np.random.default_rng(0)
X = _data.normal(size=(EXAMPLES, FEATURES)).astype(np.float32)
Y = X @ _data.normal(size=FEATURES).astype(np.float32)


def sound(gradient: np.ndarray) -> np.ndarray:
    return gradient


def flipped(gradient: np.ndarray) -> np.ndarray:
    return (gradient.view(np.uint32) ^ np.uint32(1 << 20)).view(np.float32)


class Arrays:
    """A `Part` made of named arrays."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self.arrays = arrays

    def save(self) -> Tree:
        return {name: array.copy() for name, array in self.arrays.items()}

    def load(self, saved: Tree) -> None:
        for name, array in self.arrays.items():
            array[...] = saved[name]


class LinearModel(Arrays):
    def __init__(self) -> None:
        self.weights, self.momentum = np.zeros((2, FEATURES), np.float32)
        self.uses = np.zeros(EXAMPLES, np.float32)
        """How often each example has gone into an update."""
        super().__init__(weights=self.weights, momentum=self.momentum, uses=self.uses)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.weights.tobytes() + self.momentum.tobytes()).hexdigest()


class _Steps(Task):
    """What both tasks share. `work` is called once for each virtual node that is run, to take time."""

    def __init__(self, model: LinearModel, steps: int, virtual_nodes: int, work: Callable[[], None]) -> None:
        self._model, self._steps, self._virtual_nodes, self._work = model, steps, virtual_nodes, work
        self._position = np.zeros((), np.int64)

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        self.dry_run()
        ahead()

    def dry_run(self) -> None:
        self._work()

    def loop_body(self, group: Group) -> None:
        """Runs an iteration for a script that owns its loop."""
        self.advance(group)

    @property
    def done(self) -> bool:
        return self.data_position >= self._steps

    @property
    def data_position(self) -> int:
        return int(self._position)


class Fit(_Steps):
    """`device` gets each gradient, and returns it as the hardware would. `after_epoch` is like a callback."""

    def __init__(
        self,
        model: LinearModel,
        epochs: int,
        rate: float,
        virtual_nodes: int,
        work: Callable[[], None],
        device: Device = sound,
        after_epoch: Callable[[int], None] = lambda epoch: None,
    ) -> None:
        super().__init__(model, epochs * STEPS_PER_EPOCH, virtual_nodes, work)
        self._device, self._after_epoch = device, after_epoch
        self._rate = np.float32(rate)
        self.trained_model = model
        self.fingerprint = {"call": "fit", "rate": str(rate)}
        self.parts = {"model": model, "position": Arrays(step=self._position)}

    def advance(self, group: Group) -> None:
        self._update(group.sum(functools.partial(self._compute, self.data_position)).sums[0])
        self._position += 1
        self._end_step()

    def loop_body(self, group: Group) -> None:
        """Gives the bits of `advance`, but could not be run again: it changes the state before and between its sums."""
        step = self.data_position
        self._position += 1
        [total] = group.sum(functools.partial(self._compute, step)).sums
        self._update(total)
        if step % 3 == 0:
            weights = self._model.weights
            group.sum(lambda node: [self._device(weights * np.float32(node))])
        total[...] = 0
        self._end_step()

    @property
    def epoch(self) -> int:
        return self.data_position // STEPS_PER_EPOCH

    def _update(self, total: np.ndarray) -> None:
        model = self._model
        model.momentum[...] = np.float32(0.5) * model.momentum + total[:FEATURES]
        model.weights -= self._rate * model.momentum
        model.uses += total[FEATURES:]

    def _end_step(self) -> None:
        if self.data_position % STEPS_PER_EPOCH == 0:
            self._after_epoch(self.data_position // STEPS_PER_EPOCH)

    def _compute(self, step: int, node: int) -> Summands:
        self._work()
        rows, x = node_inputs(step, node, self._virtual_nodes)
        gradient = self._device(residual_gradient(self._model, rows, x))
        return [np.concatenate([gradient, np.bincount(rows, minlength=EXAMPLES)], dtype=np.float32)]

    def state_checksum(self) -> str:
        return self._model.digest

    def run_sample(self) -> tuple[str, list[Summands]]:
        return "", [self._compute(0, 0)]

    @property
    def progress(self) -> Progress:
        return Progress(
            step=self.data_position, total_steps=self._steps, digest=self._model.digest if self.done else None
        )


class Score(_Steps):
    """The mean squared error. Like `vf.evaluate`, it changes no model."""

    progress = Progress()

    def __init__(self, model: LinearModel, virtual_nodes: int, work: Callable[[], None]) -> None:
        super().__init__(model, 2, virtual_nodes, work)
        self._error = np.zeros(())
        self.fingerprint = {"call": "score"}
        self.parts = {"model": model, "position": Arrays(step=self._position, error=self._error)}

    def advance(self, group: Group) -> None:
        half = np.arange(self.data_position, EXAMPLES, 2)

        def compute(node: int) -> float:
            self._work()
            rows = half[node_examples(len(half), self._virtual_nodes, node)]
            return float(np.square(X[rows] @ self._model.weights - Y[rows]).sum())

        self._error += sum(group.gather(compute))
        self._position += 1

    def finish(self, group: Group) -> Tree:
        return float(self._error) / EXAMPLES


def residual_gradient(model: LinearModel, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    return (x @ model.weights - Y[rows]) @ x / np.float32(BATCH)


@functools.cache
def node_inputs(step: int, node: int, virtual_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """A virtual node's rows, and their features after dropout: a function of the position alone."""
    epoch, batch = divmod(step, STEPS_PER_EPOCH)
    rows = np.random.default_rng(epoch).permutation(EXAMPLES)[batch * BATCH : (batch + 1) * BATCH]
    rows = rows[node_examples(len(rows), virtual_nodes, node)]
    return rows, X[rows] * (np.random.default_rng([step, node]).random((len(rows), FEATURES)) > 0.1)
