import os
import time

import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import CLASSES, WEIGHTS, X
from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.core import runtime
from virtualflow.core.streams import Stream


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setattr(runtime.Runtime, "checks_data", lambda self: True)


def checksums_of(data):
    source = data.open(8, 1, True, Stream(()), 2)
    source.close()
    return source.checksums


def changed(array, row):
    copy = array.copy()
    copy[row] += 1
    return copy


@pytest.mark.parametrize(
    ("make", "row", "names"),
    [
        (lambda x: Data(x, CLASSES), 33, ["inputs"]),
        (lambda x: Data({"a": X, "b": X}, [CLASSES, x]), 33, ["targets"]),
        (lambda x: Data(X, CLASSES, x[:, 0]), 33, ["sample weights"]),
        (lambda x: Data(x, CLASSES).split(0.2)[0], 33, []),
        (lambda x: Data(x, CLASSES).split(0.2)[1], 33, ["inputs"]),
        (lambda x: Data(x[:, 0].astype(str)), 33, ["inputs"]),
        (lambda x: Data(tf.sparse.from_dense(x)), 33, ["inputs"]),
        (lambda x: Data(tf.RaggedTensor.from_tensor(x)), 33, ["inputs"]),
        (lambda x: Data(vf.Examples((x, CLASSES), lambda example, seed: example)), 33, ["examples"]),
        (lambda x: Data(vf.Examples(list(zip(x, CLASSES, strict=True)))), 33, ["examples"]),
        (lambda x: Data(tf.data.Dataset.from_tensor_slices((X, x)).batch(8)), 33, ["tensors"]),
        (lambda x: Data(iter([(x[:8], CLASSES[:8])] * 3)), 2, ["first batch"]),
    ],
)
def test_a_changed_row_is_noticed_in_the_part_that_holds_it(make, row, names):
    before, after = checksums_of(make(X)), checksums_of(make(changed(X, row)))
    assert checksums_of(make(X.copy())) == before
    assert [name.partition(",")[0] for name in before if before[name] != after[name]] == names


def test_sample_weights_that_were_not_there_count_as_a_change():
    before, after = checksums_of(Data(X, CLASSES)), checksums_of(Data(X, CLASSES, WEIGHTS))
    assert before["sample weights"] != after["sample weights"]


def test_files_may_move_to_another_folder():
    def paths(folder, name):
        return checksums_of(Data(np.array([f"{folder}/{name}-{index}.png" for index in range(9)])))

    assert paths("/one", "cat") == paths("/other", "cat") != paths("/one", "dog")


def test_examples_that_differ_at_each_reading_are_not_compared():
    class Noisy:
        random = np.random.default_rng(0)

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return self.random.normal(size=3)

    assert checksums_of(Data(Noisy())) == {}


def test_a_corrected_line_in_a_datasets_file_is_noticed_unless_the_script_wrote_it(tmp_path):
    def lines(last_label, age):
        for name in "ab":
            (tmp_path / name).write_text("1\n" * 99 + f"{last_label if name == 'b' else 1}\n")
            os.utime(tmp_path / name, (time.time() - age,) * 2)
        files = tf.data.Dataset.list_files(str(tmp_path / "*"))
        return checksums_of(Data(tf.data.TextLineDataset(files).map(tf.strings.to_number).batch(8))).get("files")

    assert lines(1, age=1e6) == lines(1, age=2e6) != lines(0, age=1e6)
    assert lines(1, age=0) is None
