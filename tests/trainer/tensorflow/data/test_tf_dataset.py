"""`tf.data` pipelines, against plain iteration, and through a newcomer at every position."""

import shutil
from contextlib import nullcontext
from itertools import islice

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import through_codec
from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.backends.tensorflow.data.tf_dataset import DatasetReader
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream

AUTO = tf.data.AUTOTUNE
NODES = range(3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pixels = np.random.default_rng(0).integers(0, 256, (14, 9, 9, 3), np.uint8)
    for index, image in enumerate(pixels):
        (folder / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / "images" / str(index % 2) / f"{index}.jpg", image[: 5 + index % 4], scale=False)
    for shard, paths in enumerate(np.array_split(sorted(folder.rglob("*.jpg")), 4)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.gz"), "GZIP") as writer:
            for path in paths:
                writer.write(path.read_bytes())
    return folder


def records(folder):
    files = tf.data.Dataset.list_files(str(folder / "*.gz"))
    return files.interleave(lambda file: tf.data.TFRecordDataset(file, "GZIP"), 2, num_parallel_calls=AUTO)


def decode(record):
    return tf.image.resize(tf.io.decode_jpeg(record, 3), [4, 4]) / 255.0


def directory(folder, batch_size=4):
    return keras.utils.image_dataset_from_directory(
        folder / "images", image_size=(4, 4), batch_size=batch_size, verbose=False
    )


def numbers():
    return tf.data.Dataset.range(14, output_type=tf.float32)


def with_layer(dataset, **options):
    layer = layers.RandomFlip()
    return dataset.map(lambda x, y: (layer(x, training=True), y), **options)


def with_own_generator(_):
    global RANDOM
    RANDOM = np.random.default_rng(0)
    return numbers().map(lambda x: tf.numpy_function(lambda x: x + np.float32(RANDOM.normal()), [x], tf.float32))


def previewed(folder):
    dataset = directory(folder)
    next(iter(dataset))
    return dataset


# Each with the words that the warning has, if a newcomer must replay a part of the epoch.
PIPELINES = {
    "records": (lambda f: records(f).shuffle(100).map(decode, AUTO).batch(4).prefetch(AUTO), None),
    "map, shuffle, repeat": (lambda f: records(f).shuffle(3).map(decode).repeat(2).shuffle(20).batch(8, True), None),
    "endless": (lambda f: records(f).map(decode, AUTO).shuffle(20).repeat().batch(4).prefetch(2), None),
    "directory": (lambda f: previewed(f).map(lambda x, y: {"x": x / 255, "y": tf.one_hot(y, 2)}), None),
    "unequal shapes": (
        lambda f: (
            records(f).map(tf.io.decode_jpeg).filter(lambda _: True).map(lambda x: tf.reduce_max(x, [0, 1])).batch(4)
        ),
        None,
    ),
    "layers on rows": (lambda f: with_layer(directory(f, None), num_parallel_calls=AUTO).batch(4, True), None),
    "layers on batches": (lambda f: with_layer(directory(f), num_parallel_calls=AUTO).prefetch(2), None),
    "layers before a shuffle": (lambda f: with_layer(directory(f, None)).shuffle(5).batch(4), "seed_generator_state"),
    "Keras's global generator": (
        lambda _: numbers().map(lambda x: x + keras.random.normal([]), AUTO).batch(7),
        "seed_generator_state",
    ),
    "ragged": (lambda _: numbers().shuffle(9).map(tf.range).ragged_batch(4), None),
    "cache": (lambda f: records(f).map(decode).cache().shuffle(9).batch(4), "cache()"),
    "own generator": (lambda f: with_own_generator(f).batch(4), "a generator of its own"),
}
QUICK = "records", "layers on batches", "ragged", "cache", "own generator"


def as_bytes(leaves):
    return [np.asarray(part).tobytes() for part in tf.nest.flatten(leaves, expand_composites=True)]


def opened(build, *arguments):
    vf.init()
    keras.random.normal([])  # Makes the global generator, which a map cannot.
    return runtime.current().cursor_over(
        {"train": Data(build(*arguments)).open(None, 3, True, Stream((0,)), len(NODES))}
    )


def take(cursor):
    batch = cursor.read("train", NODES)
    pieces = [batch.node(node) for node in NODES[: batch.rows]]
    cursor.consume("train")
    return [tf.concat(leaf, 0) for leaf in zip(*pieces, strict=True)]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PIPELINES]
)
def test_a_pipeline_gives_tensorflows_own_batches_also_to_a_newcomer(name, folder, capfd, monkeypatch):
    build, obstacle = PIPELINES[name]
    with monkeypatch.context() as stock:
        stock.setattr(tf.data.Dataset, "shuffle", tf.data.Dataset.shuffle.__wrapped__)
        keras.utils.set_random_seed(0)
        keras.random.normal([])
        plain = build(folder)
        expected = list(islice((as_bytes(batch) for _ in range(7) for batch in plain.take(14)), 14))

    cursor, saved = opened(build, folder), {}
    for step in range(14):
        if step in (7, 8):
            saved[step] = through_codec(cursor.save())
        assert as_bytes(take(cursor)) == expected[step], step
    for start, state in saved.items():
        (newcomer := opened(build, folder)).load(state)
        assert [as_bytes(take(newcomer)) for _ in expected[start:]] == expected[start:], start
    output = "".join(capfd.readouterr())
    assert obstacle in output if obstacle else "reads and discards" not in output


def test_a_position_that_was_saved_without_the_sources_state_is_reached_by_replay(folder, capfd):
    cursor = opened(directory, folder)
    for _ in range(9):
        take(cursor)
    (newcomer := opened(directory, folder)).load({name: cursor.save()[name] for name in ("at", "ended")})
    assert as_bytes(take(newcomer)) == as_bytes(take(cursor))
    assert "reads and discards 9 batches" in "".join(capfd.readouterr())


def test_a_worker_decodes_its_own_rows_and_one_more_and_notices_other_data():
    decoded = []

    def build(offset):
        def note(x):
            decoded.append(x)
            return x + offset

        return numbers().map(lambda x: tf.numpy_function(note, [x], tf.float32), AUTO).batch(6).prefetch(1)

    def second_batch(offset, nodes):
        source = opened(build, offset).sources["train"]
        decoded.clear()
        batch = source.read(0, 1, nodes)
        source.ends_after(1)
        assert batch.reading_seconds() > 0
        return batch.checksum(), sorted(row for row in decoded if row < 12)

    (first, rows), (second, other_rows) = second_batch(0, range(1)), second_batch(0, range(1, 3))
    assert (rows, other_rows) == ([6, 7, 11], [8, 9, 10, 11])
    assert first == second != second_batch(1, range(1))[0]


def augmented(batched):
    def augment(x):
        if tf.random.uniform([]) < 2:
            x = tf.image.random_brightness(x, 1.0)
        return x + tf.random.normal(tf.shape(x))

    zeros = tf.data.Dataset.from_tensor_slices(tf.zeros([8, 1, 1, 1]))
    return zeros.batch(4).map(augment, AUTO) if batched else zeros.map(augment, AUTO).shuffle(4).batch(4)


@pytest.mark.parametrize("batched", [False, True])
def test_tf_random_draws_afresh_for_each_row_and_epoch_and_alike_on_any_worker(batched):
    cursor = opened(augmented, batched)
    drawn = np.array([take(cursor)[0] for _ in range(6)])
    assert len(np.unique(drawn)) == 24
    (newcomer := opened(augmented, batched)).load(
        {"at": {"train": (2, 1)}, "ended": (("train", 0, 2), ("train", 1, 2))}
    )
    np.testing.assert_array_equal(newcomer.read("train", range(2, 3)).node(2)[0], drawn[5, 3:])
    DatasetReader(augmented(batched), Stream((0,)), 1).expect_passes(2)


def test_a_map_whose_variables_have_changed_since_is_left_as_it_was_traced():
    def build():
        dataset = numbers()
        for offset in (100, 1000):
            dataset = dataset.map(lambda x: x + offset + 0 * tf.random.uniform([]))  # noqa: B023
        return dataset.batch(4)

    assert take(opened(build))[0].numpy().tolist() == [1100, 1101, 1102, 1103]
    with pytest.raises(FatalError, match=r"uses tf\.random\.uniform"):
        DatasetReader(build(), Stream((0,)), 1).expect_passes(2)


def noisy(dataset):
    """The filter keeps the map where it is."""
    return dataset.map(lambda x: (x, tf.random.uniform([]))).filter(lambda x, noise: True)


@pytest.mark.parametrize(
    ("build", "passes", "refused"),
    [
        (lambda: noisy(numbers()), [2], True),
        (lambda: noisy(numbers()), [1, 1], True),
        (lambda: noisy(numbers()).shuffle(99), [2], True),
        (lambda: noisy(numbers().shuffle(99, reshuffle_each_iteration=False)), [2], True),
        (lambda: noisy(numbers().shuffle(99)), [2], False),
        (lambda: noisy(numbers()).repeat(2), [1], False),
    ],
)
def test_training_is_refused_just_if_each_example_would_get_the_same_noise_again(build, passes, refused):
    dataset = build().batch(1)
    seen = [(float(x[0]), float(noise[0])) for _ in range(sum(passes)) for x, noise in dataset]
    assert (len(set(seen)) == len(seen) / 2) == refused

    model = keras.Sequential([keras.Input(()), layers.Reshape((1,)), layers.Dense(1)])
    model.compile("sgd", "mae")
    with pytest.raises(FatalError, match="same numbers for the same examples") if refused else nullcontext():
        for epochs in passes:
            vf.fit(model, dataset, epochs=epochs, virtual_nodes=1, verbose=0)


def test_draws_in_a_branch_and_in_the_next_map_are_independent():
    def build():
        def in_branch(_):
            choice = tf.random.uniform([])
            return choice, tf.random.uniform([]) if choice < 2 else 0.0

        return numbers().map(in_branch).map(lambda *drawn: (*drawn, tf.random.uniform([]))).batch(4)

    assert len(np.unique(take(opened(build)))) == 12


def test_workers_may_keep_the_same_files_in_different_places(folder, tmp_path, capfd):
    cursor = opened(directory, shutil.copytree(folder, tmp_path / "copy"))
    for _ in range(9):
        take(cursor)
    saved, expected = through_codec(cursor.save()), cursor.read("train", NODES).checksum()
    shutil.rmtree(tmp_path / "copy")
    (newcomer := opened(directory, folder)).load(saved)
    assert newcomer.read("train", NODES).checksum() == expected
    assert "reads and discards 1 batches" in "".join(capfd.readouterr())
