"""Data that comes as whole batches, in an order of its own: `tf.data.Dataset`, `PyDataset`, Grain and generators.

Such data remembers its past (a shuffle's epoch, a random layer's counter). So that all workers' copies have the same
past, each always reads precisely one batch ahead.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from virtualflow.backends.tensorflow import numerics
from virtualflow.backends.tensorflow.data.checksums import checksum_of_leaves
from virtualflow.backends.tensorflow.data.readers import CannotSave, Reader
from virtualflow.backends.tensorflow.step.batch import Batch, Leaves, Moment, Past
from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError

_clock = itertools.count()


class Sequential:
    """A `Source`, and its own `Past`."""

    _current: Leaves
    _next: Future[Leaves | None]
    _turn_start: Tree
    """A mark for the start of this turn, if there could be a use for one."""

    def __init__(self, reader: Reader) -> None:
        self.past: Past | None = self
        self._reader = reader
        self._thread = ThreadPoolExecutor(1, "virtualflow-input")
        self._started: dict[tuple[int, int, range], Future[Callable[[], Batch] | None]] = {}
        self.batches, self.endless = reader.batches, reader.endless
        self.size = f"{self.batches or 'uncounted'} batches"
        self.checksums: dict[str, str] = {}
        self.needs_first_turn, self.shared = reader.needs_first_turn, reader.shared
        self.expect_passes = reader.expect_passes

        # An iterator opened only for a look would be part of the data's past, so this one serves the first turn.
        self._turn = -1
        self._open()
        self._first = self._current
        self.layout = reader.inspect(self._current, self._next.result())
        self.batch_size = reader.rows(self._first)

    def sample(self, rows: int) -> Leaves:
        return self._reader.sample(self._first, min(rows, self.batch_size))

    def checksum_first_batch(self) -> dict[str, str]:
        """Call it before the first `read`.

        The batch also depends on earlier passes over the data, and on how its transforms round. Both go into its name,
        so that it is compared only where it has to be equal.
        """
        conditions = codec.checksum([self._turn_start and self._turn_start["lasting"], numerics.key()])[:6]
        return {f"first batch, variant {conditions}": checksum_of_leaves(self.sample(self.batch_size))}

    def read(self, turn: int, index: int, nodes: range) -> Batch:
        if turn == self._turn + 1:
            self._open()
        if turn != self._turn or index < self._index:
            raise RuntimeError("The job went back to an earlier step, and this worker's dataset cannot be rewound.")
        while self._index < index:
            self._step_forward()
        reader, following = self._reader, self._next
        ahead = self._started.get((turn, index, nodes))
        batch = (ahead and ahead.result()) or reader.start(self._current, turn, index, nodes)

        def start_next() -> Callable[[], Batch] | None:
            return None if (leaves := following.result()) is None else reader.start(leaves, turn, index + 1, nodes)

        self._started = {(turn, index + 1, nodes): self._thread.submit(start_next)} if reader.starts_ahead else {}
        return batch()

    def ends_after(self, index: int) -> bool:
        for future in self._started.values():
            future.exception()
        self._reader.settle()
        return self._next.result() is None

    def close(self) -> None:
        self._next.exception()
        self._thread.shutdown()
        self._reader.end_turn(self._turn)
        self._reader.close()

    def mark(self, moment: Moment) -> Tree:
        reader = self._reader
        if moment != "tick":
            self._next.result()
            reader.review()
        if moment != "tick" and not reader.hidden_state:
            here = {"turn": self._turn, "index": self._index, "order": next(_clock), "obstacle": reader.obstacle}
            if moment == "end":
                return here | {"lasting": reader.lasting()}
            try:
                if not reader.obstacle:
                    ahead = reader.pack(self._current, self._next.result())
                    return here | reader.snapshot() | {"ahead": ahead, "start": self._turn_start}
            except CannotSave as cause:
                reader.obstacle = str(cause)
        if reader.hidden_state or not (reader.obstacle and self._turn_start):
            return {"obstacle": reader.hidden_state or reader.obstacle}
        return {**self._turn_start, "obstacle": reader.obstacle}

    def go_to(self, mark: Tree) -> bool:
        reader = self._reader
        self._next.exception()
        if "index" not in mark and mark["turn"] <= self._turn:
            return True
        if not reader.restore(mark):
            return False
        self._turn, self._started = mark["turn"], {}
        if "index" not in mark:
            self._begin_turn()
        elif "ahead" in mark:
            self._index, self._turn_start = mark["index"], mark["start"]
            self._current, following = reader.unpack(mark["ahead"])
            self._next = self._thread.submit(lambda: following)
        return True

    def _open(self) -> None:
        if self._turn >= 0:
            self._next.result()
            self._reader.end_turn(self._turn)
        self._turn += 1
        self._begin_turn()

    def _begin_turn(self) -> None:
        lasting = self._reader.turn_start()
        self._turn_start = lasting and {"turn": self._turn, "order": next(_clock), "lasting": lasting}
        self._index = -1
        if self._reader.open(self._turn):
            self._next = self._thread.submit(self._reader.fetch, self._turn, 0)
        self._step_forward()

    def _step_forward(self) -> None:
        leaves = self._next.result()
        if leaves is None:
            raise FatalError(
                f"The data has no batch {self._index + 1} in pass {self._turn + 1}. Check that it is not empty and is "
                "the same on every worker. A generator must last for all epochs: loop it, and pass steps_per_epoch."
            )
        self._current = leaves
        self._index += 1
        self._next = self._thread.submit(self._reader.fetch, self._turn, self._index + 1)
