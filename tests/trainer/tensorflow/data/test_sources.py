import grain
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, VALUES, X, assert_like_keras, classifier
from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream

NUMBERS = np.arange(35)


class Counting:
    """A sequence that remembers what was read from it."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return 35

    def __getitem__(self, index):
        self.read.append(index)
        return X[index] + np.random.normal(size=5), int(CLASSES[index])


class Batches(keras.utils.PyDataset):
    def __init__(self, noisy=False):
        super().__init__()
        self.order, self.noisy, self.random = np.arange(35), noisy, np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * index + 16]
        return X[rows] + self.noisy * (self.random.normal() + np.random.normal()), CLASSES[rows]

    def on_epoch_end(self):
        if self.noisy:
            np.random.shuffle(self.order)


def test_every_example_is_used_once_an_epoch_in_a_new_order_also_across_calls():
    counts, epochs = layers.Layer(), []
    visits = counts.add_weight(shape=[35], initializer="zeros", trainable=False, aggregation="sum")

    def step(numbers):
        visits.assign_add(tf.reduce_sum(tf.one_hot(numbers, 35), 0))

    snapshots = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: epochs.append(visits.numpy()))
    for count in (2, 1):
        vf.train(
            step,
            NUMBERS,
            state=[counts],
            batch_size=16,
            epochs=count,
            virtual_nodes=6,
            callbacks=[snapshots],
            verbose=0,
        )
    batches = np.diff([np.zeros(35), *epochs], axis=0).reshape(3, 3, 35)
    assert np.array_equal(batches.sum(1), np.ones((3, 35)))
    assert batches.sum(2).tolist() == [[16, 16, 3]] * 3
    assert len(np.unique(batches[:, 0], axis=0)) == 3


def test_memory_maps_match_keras(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_like_keras(classifier, np.load(tmp_path / "x.npy", mmap_mode="r"), tf.constant(CLASSES))


def test_a_worker_reads_only_its_own_examples_and_joins_late_without_replay():
    items = Counting()
    source = Data(items).open(16, None, False, Stream((0,)), 4)
    items.read.clear()
    batch = source.read(pass_index=7, index=1, nodes=range(2, 3))
    assert not source.ends_after(1)
    assert np.array_equal(batch.node(2)[1], CLASSES[24:28])
    assert items.read == [24, 25, 26, 27, 34]  # The last is prefetched from the next batch.


@pytest.mark.parametrize(
    "wrap", [np.array, vf.Examples, lambda names: tf.data.Dataset.from_tensor_slices(names).batch(16)]
)
def test_files_listed_in_another_order_change_the_checksum(wrap):
    names = [f"{number}.png" for number in NUMBERS]
    sources = [Data(wrap(order)).open(16, None, True, Stream((0,)), 2) for order in (names, names, names[::-1])]
    first, same, other = (source.read(0, 0, range(1)).checksum() for source in sources)
    assert first == same != other


def write_records(folder):
    for shard, rows in enumerate(np.array_split(NUMBERS, 3)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for row in rows:
                writer.write(np.array([*X[row], CLASSES[row]], "float32").tobytes())
    return vf.TFRecords(folder / "*.tfrecord")


def test_a_transform_draws_anew_for_each_example_and_epoch():
    noise, twin = layers.GaussianNoise(1.0, seed=3), layers.GaussianNoise(1.0, seed=3)

    def transform(x, seed):
        drawn = noise(x, training=True)
        return drawn, tf.random.stateless_normal([1], seed), tf.random.normal([1]), twin(x, training=True)

    source = Data(vf.Examples(np.zeros((8, 1)), transform)).open(8, None, False, Stream((0,)), 2)
    draws = np.array([source.read(each, 0, range(2)).node(node) for each in (0, 1, 0) for node in (0, 1)])
    assert len(np.unique(draws[:4])) == 48
    assert np.array_equal(draws[:, 0], draws[:, 3])
    assert np.array_equal(draws[:2], draws[4:])


def slices():
    return tf.data.Dataset.from_tensor_slices((X, CLASSES))


@pytest.mark.parametrize(
    ("data", "options"),
    quick_cases(
        [
            (lambda: slices().filter(lambda x, y: y < 2).batch(8), {"class_weight": {0: 2.0, 1: 0.5}}),
            (lambda: slices().repeat().batch(8), {"steps_per_epoch": 3, "validation_steps": 2}),
            (Batches, {}),
        ],
        0,
    ),
    ids=["uncounted", "endless", "PyDataset"],
)
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_batched_data_matches_keras(data, options):
    assert_like_keras(classifier, data(), batch_size=None, validation_data=data(), **options)


def test_grain_gives_examples_or_if_batched_batches():
    examples = grain.MapDataset.range(35).map(lambda row: (X[row], CLASSES[row]))
    for data in (examples, examples.batch(16).map(lambda batch: batch)):
        source = Data(data).open(16, None, False, Stream((0,)), 2)
        assert np.array_equal(source.read(0, 1, range(2)).node(1)[0], X[24:32])
    with pytest.raises(FatalError, match="never ends"):
        vf.Examples(examples.repeat())


def test_ragged_tokens_match_keras():
    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(2)
            self.compile("sgd", "mse")

        def call(self, tokens):
            return self.head(tf.one_hot(tokens.to_tensor(shape=[None, 7]), 9)[:, 0])

    assert_like_keras(Pooled, tf.ragged.constant([row[row > 0] for row in TOKENS]), VALUES)


def augmented_dataset(_):
    noise = layers.GaussianNoise(0.1)
    dataset = slices().shuffle(35).batch(16).map(lambda x, y: (noise(x, training=True), y))
    list(dataset.take(1))
    return dataset


def generated(_, random=np.random):
    while True:
        rows = random.choice(35, 16)
        yield X[rows], CLASSES[rows]


def from_generator(folder, random=lambda: np.random.default_rng(0)):
    signature = tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int64)
    return tf.data.Dataset.from_generator(lambda: generated(folder, random()), output_signature=signature).prefetch(2)


def grain_batches(epochs=1):
    rows = grain.MapDataset.range(35).shuffle(seed=1).repeat(epochs)
    return rows.random_map(lambda row, random: (X[row] + random.normal(), CLASSES[row]), seed=2).batch(8)


def decoded_records(folder):
    def decode(record, seed):
        numbers = tf.ensure_shape(tf.io.decode_raw(record, tf.float32), [6])
        return numbers[:5] + tf.random.stateless_normal([5], seed), numbers[5]

    return vf.Examples(write_records(folder), decode)


@pytest.mark.parametrize(
    ("data", "replays"),
    quick_cases(
        [
            (augmented_dataset, None),
            (lambda _: Batches(noisy=True), None),
            (lambda _: grain_batches(), None),
            (lambda _: iter(grain_batches(epochs=9)), None),
            (generated, "a generator"),
            (from_generator, "Dataset.from_generator"),
            (lambda _: Counting(), None),
            (decoded_records, None),
        ],
        1,
        4,
    ),
    ids=["tf.data", "PyDataset", "Grain", "Grain iterator", "generator", "from_generator", "sequence", "TFRecords"],
)
def test_a_newcomer_in_epoch_three_or_in_a_later_call_gets_the_same_data(data, replays, tmp_path, capfd):
    def script():
        model, source = classifier(), data(tmp_path)
        for epochs in (3, 1):
            vf.fit(model, source, batch_size=16, steps_per_epoch=3, epochs=epochs, virtual_nodes=4, verbose=0)
            if data is augmented_dataset:
                list(source)
        return vf.digest(model)

    assert Relay(9, 14)(script) == Relay()(script)
    output = "".join(capfd.readouterr())
    assert f"the state of {replays} cannot be saved" in output if replays else "reads and discards" not in output


@pytest.mark.slow
def test_a_newcomer_fills_a_cache_as_the_call_that_it_skips_did():
    def script():
        model, dataset = classifier(), slices().shuffle(35).batch(16).cache()
        for epochs in (1, 3):
            vf.fit(model, dataset, epochs=epochs, verbose=0)
        return vf.digest(model)

    assert Relay(9)(script) == Relay()(script)


@pytest.mark.slow
def test_images_from_a_directory(tmp_path):
    for index in range(10):
        (folder := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        keras.utils.save_img(folder / f"{index}.png", np.full((4, 4, 3), 20 * index), scale=False)

    def script():
        dataset = keras.utils.image_dataset_from_directory(tmp_path, image_size=(4, 4), batch_size=4, verbose=False)
        model = keras.Sequential([layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(2, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        vf.fit(model, dataset, epochs=3, virtual_nodes=2, verbose=0)
        return vf.digest(model)

    assert Relay(9)(script) == Relay()(script)


def test_a_dataset_that_races_for_the_global_generators_is_refused_and_one_with_its_own_trains():
    with pytest.raises(FatalError, match=r"draws from random or numpy\.random"):
        vf.fit(classifier(), from_generator(None, lambda: np.random), steps_per_epoch=1, verbose=0)
    assert vf.fit(classifier(), from_generator(None), steps_per_epoch=1, verbose=0).epoch == [0]
