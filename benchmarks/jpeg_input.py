"""Measures the examples a second of a JPEG input pipeline, and how soon a late newcomer finds its place in it."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.race import Contender, race, ratios, spread
from benchmarks.turns import Turns, take_slot, with_the_others

IMAGES, BATCH, NODES = 2048, 256, 4
PIPELINES = "directory", "records"
PARTS = "one-core", "two-cores", "position"
APART = "model.fit twice, a core each"


def write_images(folder: Path) -> None:
    import numpy as np
    import tensorflow as tf

    random = np.random.default_rng(0)
    writers = [tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) for shard in range(8)]
    noise = tf.constant(random.normal(0, 6, (375, 500, 3)), tf.float32)
    for index in range(IMAGES):
        pixels = tf.image.resize(random.uniform(0, 255, (48, 64, 3)), (375, 500)) + noise
        jpeg = tf.io.encode_jpeg(tf.saturate_cast(pixels, tf.uint8)).numpy()
        tf.io.write_file(str(folder / "images" / str(index % 2) / f"{index}.jpg"), jpeg)
        writers[index % 8].write(jpeg)
    for writer in writers:
        writer.close()


def pipeline(name: str, images: Path) -> object:
    import keras
    import tensorflow as tf

    if name == "directory":
        return keras.utils.image_dataset_from_directory(images / "images", image_size=(64, 64), batch_size=BATCH)

    def decode(record: tf.Tensor) -> tuple[tf.Tensor, int]:
        return tf.image.random_flip_left_right(tf.image.resize(tf.io.decode_jpeg(record, 3), (64, 64))), 0

    files = tf.data.Dataset.list_files(str(images / "*.tfrecord"))
    records = files.interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=tf.data.AUTOTUNE).shuffle(256)
    return records.map(decode, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def contend(options: argparse.Namespace) -> None:
    slot = take_slot(options.folder, options.cores)
    import keras
    import tensorflow as tf

    import virtualflow as vf
    from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask

    if options.virtual_nodes:
        FitTask.prepare = with_the_others(FitTask.prepare, options.folder, slot)
        vf.init()
    data = pipeline(options.pipeline, options.images)
    if options.untuned:  # At the end of a pass Keras may wait for the tuner, the longer the more it has idled here.
        untuned = tf.data.Options()
        untuned.autotune.enabled = False
        data = data.with_options(untuned)
    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    turns = Turns(options.folder, slot, IMAGES // BATCH)
    hooks = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: turns.begin(),
        on_epoch_end=lambda epoch, logs: turns.end(),
    )
    settings = {"epochs": 10**6, "verbose": 0, "callbacks": [hooks]}
    if options.virtual_nodes:
        vf.fit(model, data, virtual_nodes=options.virtual_nodes, **settings)
    else:
        model.fit(data, **settings)


def seconds_to_go_on(name: str, images: Path, epochs: list[int]) -> list[float]:
    """Returns, for each epoch, the time from loading a data position in its middle until the batch is there."""
    import virtualflow as vf
    from virtualflow.backends.tensorflow.data.sources import Data
    from virtualflow.core import runtime
    from virtualflow.core.data.cursor import DataCursor
    from virtualflow.core.streams import Stream

    def opened() -> DataCursor:
        vf.init()
        return runtime.current().cursor_over(
            {"train": Data(pipeline(name, images)).open(None, None, True, Stream((0,)), NODES)}
        )

    cursor, steps, seconds = opened(), 0, []
    for epoch in epochs:
        while steps < (epoch - 0.5) * IMAGES / BATCH:
            cursor.read("train", range(0))
            cursor.consume("train")
            steps += 1
        saved, newcomer = cursor.save(), opened()
        started = time.perf_counter()
        newcomer.load(saved)
        newcomer.read("train", range(1)).node(0)
        seconds.append(time.perf_counter() - started)
    return seconds


def measure(name: str, images: Path, options: argparse.Namespace) -> None:
    def contender(kind: str, cores: int, *flags: object, processes: int = 1) -> Contender:
        engine = "zeromq" if "--virtual-nodes" in flags else None
        flags = "--images", images, "--cores", cores, *flags
        return Contender(kind, flags, processes, engine, (sys.executable, __file__))

    def stock(kind: str, cores: int) -> list[Contender]:
        return [contender(kind, cores, "--untuned"), contender(kind, cores)]

    ours = "--virtual-nodes", NODES
    contenders, baselines = [], {}
    if "one-core" in options.only:
        contenders += [*stock("model.fit", 1), contender("1 worker", 1, *ours)]
        contenders.append(contender("2 workers", 1, *ours, processes=2))
        # These share nothing but the machine, so no two workers can gain more on it.
        contenders.append(contender(APART, 1, "--untuned", processes=2))
        baselines |= {"1 worker": "model.fit", "2 workers": "1 worker", APART: "model.fit"}
    if "two-cores" in options.only:
        contenders += [*stock("model.fit on 2 cores", 2), contender("1 worker on 2 cores", 2, *ours)]
        baselines["1 worker on 2 cores"] = "model.fit on 2 cores"
    best = race(name, contenders, options.rounds) if contenders else {}
    for kind, each in best.items():
        batches = 2 if kind == APART else 1
        text = f"{spread([batches * BATCH / seconds for seconds in each.values()])} examples a second"
        if baseline := best.get(baselines.get(kind, "")):
            wall, busy = (spread(ratios(baseline, each, clock), batches) for clock in ("step_seconds", "cpu_seconds"))
            text += f"; {wall} of {baseline.kind}, and by processor time {busy}"
        print(f"{name}, {kind}: {text}", flush=True)
    if "position" in options.only:
        first, late = seconds_to_go_on(name, images, [1, 90])
        print(f"{name}: a newcomer reads on after {first:.2f} s in epoch 1, and {late:.2f} s in epoch 90")


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        if not (images := options.images or Path(temporary) / "data").exists():
            import virtualflow as vf

            vf.init()
            images.mkdir()
            write_images(images)
        for name in options.pipelines:
            measure(name, images, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=PIPELINES)
    parser.add_argument("--images", type=Path, help="a folder in which to keep the images for the next run")
    parser.add_argument("folder", type=Path, nargs="?", help="this and the other arguments are for internal use")
    parser.add_argument("pipeline", choices=PIPELINES, nargs="?")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--virtual-nodes", type=int)
    parser.add_argument("--untuned", action="store_true")
    arguments = parser.parse_args()
    contend(arguments) if arguments.folder else main(arguments)
