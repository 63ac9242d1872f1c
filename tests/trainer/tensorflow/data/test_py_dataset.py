import multiprocessing
import os
import random
import signal
import threading
import time
from random import uniform

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from testbed.local_job import is_running, wait_for
from tests.trainer.tensorflow.data.test_tf_dataset import as_bytes, opened, take
from tests.trainer.tensorflow.keras.one_process_faults import through_codec
from virtualflow.backends.tensorflow.data.py_dataset import _adopt


class Augmented(keras.utils.PyDataset):
    def __init__(self, draw=lambda: np.random.normal() + random.random(), **options):
        super().__init__(**options)
        self.draw, self.rows = draw, np.arange(24.0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        before = self.draw()
        time.sleep(0.01)
        return self.rows[3 * index : 3 * index + 3] + before + self.draw()

    def on_epoch_end(self):
        np.random.shuffle(self.rows)


def batches(cursor, count=20):
    try:
        return [as_bytes(take(cursor)) for _ in range(count)]
    finally:
        cursor.close()


@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_workers_share_the_batches_and_change_no_bit(use_multiprocessing, tmp_path):
    def draw():
        (tmp_path / f"{os.getpid()}-{threading.get_ident()}").touch()
        return np.random.normal() + random.random()

    parallel = batches(opened(lambda: Augmented(draw, workers=3, use_multiprocessing=use_multiprocessing)))
    makers = [path.name.partition("-")[0] for path in tmp_path.iterdir()]
    assert len(set(makers) if use_multiprocessing else makers) >= 4
    assert parallel == batches(opened(Augmented))


def test_forked_readers_outlive_the_thread_that_forked_them_and_end_in_order():
    """One that is killed instead may hold the lock of the pool's queue, for which the others then wait for ever."""
    before = set(multiprocessing.active_children())
    cursor = opened(lambda: Augmented(workers=3, use_multiprocessing=True))
    take(cursor), take(cursor)
    readers = set(multiprocessing.active_children()) - before
    cursor.close()
    # A signal gives a negative code. Python 3.11 gives 1 to any process that a thread pool has forked.
    assert len(readers) == 3 and all(reader.exitcode >= 0 for reader in readers)


def test_a_forked_reader_ends_with_a_worker_that_is_killed():
    fork = multiprocessing.get_context("fork")

    def worker():
        parent = os.getpid()
        fork.Process(target=lambda: (_adopt(None, parent), time.sleep(600))).start()
        time.sleep(600)

    (process := fork.Process(target=worker)).start()
    [reader] = wait_for(psutil.Process(process.pid).children, "the reader")
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not is_running(reader.pid), "the reader to end")
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("draw", [lambda: np.random.default_rng(0).normal, lambda: lambda: uniform(0, 1)])
def test_batches_that_depend_on_their_order_are_made_in_turn_and_a_newcomer_goes_on_from_them(draw, capfd):
    expected = batches(opened(lambda: Augmented(draw())))
    cursor = opened(lambda: Augmented(draw(), workers=3))
    assert [as_bytes(take(cursor)) for _ in range(11)] == expected[:11]
    (newcomer := opened(lambda: Augmented(draw(), workers=3))).load(through_codec(cursor.save()))
    assert batches(newcomer, 9) == expected[11:]
    output = "".join(capfd.readouterr())
    assert "is read by one thread" in output and "reads and discards" not in output


class Wrapper(keras.utils.PyDataset):
    """It has its own buffer, another dataset, and a layer outside it."""

    def __init__(self, **options):
        super().__init__(**options)
        noise = keras.layers.GaussianNoise(1.0)
        self.inner, self.buffer, self.augment = Augmented(), np.zeros(3), lambda x: noise(x, training=True)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        self.buffer[:] = self.augment(self.inner[index])
        return self.buffer

    def on_epoch_end(self):
        self.inner.on_epoch_end()


def test_the_state_of_inner_datasets_and_of_layers_travels(capfd):
    expected = batches(opened(Wrapper))
    cursor = opened(lambda: Wrapper(workers=2))
    assert [as_bytes(take(cursor)) for _ in range(11)] == expected[:11]
    (newcomer := opened(Wrapper)).load(through_codec(cursor.save()))
    assert batches(newcomer, 9) == expected[11:]
    assert "reads and discards" not in "".join(capfd.readouterr())


def counting():
    made = []
    return lambda: made.append(0) or len(made)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [(counting, "changes the variable made"), (lambda: lambda: float(tf.random.normal([])), "RandomStandardNormal")],
)
def test_state_outside_the_dataset_is_reached_by_replay_and_named(draw, cause, capfd):
    cursor = opened(lambda: Augmented(draw()))
    for _ in range(11):
        take(cursor)
    saved, expected = through_codec(cursor.save()), batches(cursor, 3)
    (newcomer := opened(lambda: Augmented(draw()))).load(saved)
    assert batches(newcomer, 3) == expected
    assert cause in "".join(capfd.readouterr())
