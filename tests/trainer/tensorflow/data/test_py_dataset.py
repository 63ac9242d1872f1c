import os
import random
import threading
import time
from random import uniform

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.trainer.tensorflow.data.test_tf_dataset import as_bytes, opened, take
from tests.trainer.tensorflow.keras.one_process_faults import through_codec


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
