"""Data that comes as whole batches in an order of its own, such as a generator or a framework's input pipeline.

Such data has state, like a shuffle's epoch or a random layer's counter. To keep that state equal on all workers, each
always reads exactly one batch ahead.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.data.checksums import checksum_of_leaves
from virtualflow.core.data.leaves import Leaves, dense_arrays
from virtualflow.core.data.reader import CannotSave, Reader
from virtualflow.core.data.source import Batch, Moment, SourceState
from virtualflow.core.errors import FatalError

_clock = itertools.count()


class Sequential:
    """A `Source` over a `Reader`. It is also its own `SourceState`."""

    _current: Leaves
    _next: Future[Leaves | None]
    _pass_start: Tree
    """The saved position of the start of this pass, or None if no newcomer could need it."""

    def __init__(self, reader: Reader) -> None:
        self.state: SourceState | None = self
        self._reader = reader
        self._thread = ThreadPoolExecutor(1, "virtualflow-input")
        self._started: dict[tuple[int, int, range], Future[Callable[[], Batch] | None]] = {}
        self.batches, self.endless = reader.batches, reader.endless
        self.size = f"{self.batches or 'uncounted'} batches"
        self.checksums: dict[str, str] = {}
        self.needs_first_pass, self.shared = reader.needs_first_pass, reader.shared
        self.expect_passes = reader.expect_passes

        # Opening an iterator only for a look would change the data's state, so this one also serves the first pass.
        self._pass_index = -1
        self._open()
        self._first = self._current
        self.layout = reader.inspect(self._current, self._next.result())
        self.batch_size = reader.rows(self._first)

    def sample(self, rows: int) -> Leaves:
        return self._reader.sample(self._first, min(rows, self.batch_size))

    def checksum_first_batch(self, numerics: str) -> dict[str, str]:
        """Returns an entry for `checksums`. Call it before the first `read`, with a name for this worker's numerics.

        The batch also depends on earlier passes over the data, and on how its transforms round. Both go into the
        entry's name, so that it is compared only where it has to be equal.
        """
        conditions = codec.checksum([self._pass_start and self._pass_start["lasting"], numerics])[:6]
        return {f"first batch, variant {conditions}": checksum_of_leaves(self.sample(self.batch_size))}

    def read(self, pass_index: int, index: int, nodes: range) -> Batch:
        if pass_index == self._pass_index + 1:
            self._open()
        if pass_index != self._pass_index or index < self._index:
            raise RuntimeError("The job went back to an earlier step, and this worker's dataset cannot be rewound.")
        while self._index < index:
            self._step_forward()
        reader, following = self._reader, self._next
        ahead = self._started.get((pass_index, index, nodes))
        batch = (ahead and ahead.result()) or reader.start(self._current, pass_index, index, nodes)

        def start_next() -> Callable[[], Batch] | None:
            leaves = following.result()
            return None if leaves is None else reader.start(leaves, pass_index, index + 1, nodes)

        self._started = {(pass_index, index + 1, nodes): self._thread.submit(start_next)} if reader.starts_ahead else {}
        return batch()

    def ends_after(self, index: int) -> bool:
        for future in self._started.values():
            future.exception()
        self._reader.settle()
        return self._next.result() is None

    def close(self) -> None:
        self._next.exception()
        self._thread.shutdown()
        self._reader.end_pass(self._pass_index)
        self._reader.close()

    def save_position(self, moment: Moment) -> Tree:
        reader = self._reader
        if moment != "iteration":
            self._next.result()
            reader.review()
        if moment != "iteration" and not reader.hidden_state:
            here = {"turn": self._pass_index, "index": self._index, "order": next(_clock), "obstacle": reader.obstacle}
            if moment == "end":
                return here | {"lasting": reader.lasting()}
            try:
                if not reader.obstacle:
                    ahead = [each and list(dense_arrays(each)) for each in (self._current, self._next.result())]
                    return here | reader.snapshot() | {"ahead": ahead, "start": self._pass_start}
            except CannotSave as cause:
                reader.obstacle = str(cause)
        if reader.hidden_state or not (reader.obstacle and self._pass_start):
            return {"obstacle": reader.hidden_state or reader.obstacle}
        return {**self._pass_start, "obstacle": reader.obstacle}

    def go_to(self, position: Tree) -> bool:
        reader = self._reader
        self._next.exception()
        if "index" not in position and position["turn"] <= self._pass_index:
            return True
        if not reader.restore(position):
            return False
        self._pass_index, self._started = position["turn"], {}
        if "index" not in position:
            self._begin_pass()
        elif "ahead" in position:
            self._index, self._pass_start = position["index"], position["start"]
            self._current, following = (each and reader.converter.from_dense(each) for each in position["ahead"])
            self._next = self._thread.submit(lambda: following)
        return True

    def _open(self) -> None:
        if self._pass_index >= 0:
            self._next.result()
            self._reader.end_pass(self._pass_index)
        self._pass_index += 1
        self._begin_pass()

    def _begin_pass(self) -> None:
        lasting = self._reader.pass_start()
        self._pass_start = lasting and {"turn": self._pass_index, "order": next(_clock), "lasting": lasting}
        self._index = -1
        if self._reader.open(self._pass_index):
            self._next = self._thread.submit(self._reader.fetch, self._pass_index, 0)
        self._step_forward()

    def _step_forward(self) -> None:
        leaves = self._next.result()
        if leaves is None:
            raise FatalError(
                f"The data has no batch {self._index + 1} in pass {self._pass_index + 1}. Check that it is not empty "
                "and is the same on every worker. A generator must last for all epochs: loop it, and pass "
                "steps_per_epoch."
            )
        self._current = leaves
        self._index += 1
        self._next = self._thread.submit(self._reader.fetch, self._pass_index, self._index + 1)
