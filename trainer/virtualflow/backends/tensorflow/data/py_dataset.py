"""Reads a `keras.utils.PyDataset`, whose state is its attributes and its random generators."""

import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any

import keras

from virtualflow.backends.tensorflow.data.converter import KerasConverter
from virtualflow.backends.tensorflow.internals.tf_random import random_operations_offered
from virtualflow.core import codec, runtime
from virtualflow.core.codec import Tree
from virtualflow.core.data.leaves import Leaves, checksum
from virtualflow.core.data.reader import Reader
from virtualflow.core.internals.attributes import attach, attached
from virtualflow.core.state.generators import Generators
from virtualflow.core.state.object_state import DatasetState
from virtualflow.core.streams import Stream

MAX_STATE_BYTES = 1 << 30
MAX_ARRAY_BYTES = 1 << 26
"""A larger array in a dataset is not saved, because comparing it at each checkpoint would take too long."""
PARENT_POLL_SECONDS = 0.5

_of_process: keras.utils.PyDataset


def _adopt(data: keras.utils.PyDataset, parent: int) -> None:
    """Sets up a forked process, which must not outlive a worker that is killed."""
    global _of_process
    _of_process = data
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    # Linux's parent-death signal will not do, since it comes when the thread that forked ends, not its process.
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _get_in_process(item: int, stream: Stream) -> Any:
    stream.seed_globals()
    return _of_process[item]


def _buffers_and_generators(lasting: Tree) -> str:
    """Returns a checksum of the state that would make batches depend on the order in which they are made.

    It leaves out counts and caches, which may change in any order.
    """
    flats = [flat for attributes in lasting["attributes"] for flat in attributes.values()]
    arrays = [flat for flat in flats if isinstance(flat, tuple) and flat[0].startswith("array")]
    return codec.checksum([arrays, lasting["generators"]])


class PyDatasetReader(Reader):
    """Makes batches on the dataset's own threads or processes, if their order is seen not to matter."""

    def __init__(self, data: keras.utils.PyDataset, shuffle: bool, stream: Stream, virtual_nodes: int) -> None:
        super().__init__(KerasConverter(), stream, virtual_nodes)
        self.batches, self.endless = data.num_batches, data.num_batches is None
        self._data = data
        self._shuffle = shuffle
        self._generators = Generators(data)
        self.shared = set(map(id, self._generators.own))
        self._owners = [each for each in self._generators.objects if isinstance(each, keras.utils.PyDataset)]
        self._states = [DatasetState.of(owner, (), MAX_ARRAY_BYTES) for owner in self._owners]
        for state in self._states:
            state.set_baseline(tracked=self.shared)
        self.hidden_state = attached(data, "hidden_state")
        self._order: Sequence[int] = ()
        self._is_parallel: bool | None = None if data.workers > 1 else False
        self._pool: Executor | None = None
        self._running: dict[int, Future[Any]] = {}

    def open(self, pass_index: int) -> bool:
        with self._stream.at(pass_index, 0).as_globals(), random_operations_offered(self._note_draw):
            # The first batch goes on with the numbers that the hook has left.
            self._data.on_epoch_begin()
            self._begin(pass_index)
            self._first = self.converter.leaves(self._data[self._order[0]]) if self._order else None
        if self._order and self._is_parallel is None:
            self._is_parallel = not self.hidden_state and self._repeats_side_by_side()
            if not self._is_parallel:
                runtime.current().warn(
                    "WorkersUnused",
                    f"{type(self._data).__name__} is read by one thread, because its batches could depend on the order "
                    "in which they are made. In __getitem__ keep no state, and draw as np.random.uniform() does.",
                )
        return True

    def fetch(self, pass_index: int, index: int) -> Leaves | None:
        if index >= len(self._order):
            return None
        if index and not self._is_parallel:
            with self._stream.at(pass_index, index).as_globals():
                return self.converter.leaves(self._data[self._order[index]])
        depth = max(self._data.workers, self._data.max_queue_size) if self._is_parallel else 0
        for ahead in range(max(index, 1), min(index + depth, len(self._order))):
            if ahead not in self._running:
                self._running[ahead] = self._submit(self._order[ahead], self._stream.at(pass_index, ahead))
        return self.converter.leaves(self._running.pop(index).result()) if index else self._first

    def end_pass(self, pass_index: int) -> None:
        self.close()
        with self._stream.at("end", pass_index).as_globals():
            self._data.on_epoch_end()
        if (
            pass_index & (pass_index + 1) == 0
        ):  # After 1, 2, 4 ... passes, so that a newcomer learns early if it must replay.
            self.review()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._running = None, {}

    def review(self) -> None:
        wait(self._running.values())
        for owner, state in zip(self._owners, self._states, strict=True):
            if stranded := state.stranded():
                self._hide(f"{type(owner).__name__} changes {' and '.join(stranded)}, which cannot be saved")
        if not self.hidden_state and codec.size(self.lasting()) > MAX_STATE_BYTES:
            self._hide(f"{type(self._data).__name__} has changed over 1 GiB of its attributes")

    def lasting(self) -> Tree:
        return {"attributes": [state.save() for state in self._states], "generators": self._generators.save()}

    def restore(self, saved: Tree) -> bool:
        self.close()
        self._load(saved["lasting"])
        self._begin(saved["turn"])
        return True

    def _load(self, lasting: Tree) -> None:
        for state, saved in zip(self._states, lasting["attributes"], strict=False):
            state.load(saved)
        self._generators.load(lasting["generators"])

    def _begin(self, pass_index: int) -> None:
        count = self._data.num_batches
        shuffled = count is not None and self._shuffle
        whole = range(2**62 if count is None else count)
        self._order = self._stream.at("order", pass_index).permutation(count).tolist() if shuffled else whole

    def _repeats_side_by_side(self) -> bool:
        """Returns whether batches can be made in parallel.

        It makes the first batch once alone and once as a parallel reader would, and then undoes both.
        """
        data, before, stream = self._data, self.lasting(), self._stream.at("trial")
        on_threads = not data.use_multiprocessing
        with stream.as_globals():
            alone = checksum(self.converter.leaves(data[self._order[0]]))
        with (
            self._stream.at("other").as_globals(),
            stream.as_globals_of_thread() if on_threads else stream.as_globals(),
        ):
            repeats = checksum(self.converter.leaves(data[self._order[0]])) == alone
            data[self._order[len(self._order) > 1]]
        is_unchanged = _buffers_and_generators(self.lasting()) == _buffers_and_generators(before)
        self._load(before)
        held = self._generators
        return repeats and is_unchanged and not (held.holds_file or (on_threads and held.holds_shared))

    def _note_draw(self, kind: str, *_: object) -> None:
        self._hide(f"the state of tf.random's {kind} in {type(self._data).__name__} cannot be saved")

    def _hide(self, cause: str) -> None:
        self.hidden_state = cause
        attach(self._data, "hidden_state", cause)

    def _submit(self, item: int, stream: Stream) -> Future[Any]:
        data = self._data
        if data.use_multiprocessing:
            # The processes are forked for each pass, as in Keras, so that they see what the hooks have done.
            fork = multiprocessing.get_context("fork")
            self._pool = self._pool or ProcessPoolExecutor(data.workers, fork, _adopt, (data, os.getpid()))
            return self._pool.submit(_get_in_process, item, stream)

        def get() -> Any:
            with stream.as_globals_of_thread():
                return data[item]

        self._pool = self._pool or ThreadPoolExecutor(data.workers, "virtualflow-input")
        return self._pool.submit(get)
