"""Trains an image CNN from TFRecords. Each worker reads, decodes and augments only its own examples.

Without --records it first writes Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence) as
TFRecords in a temporary folder.
"""

import argparse
import tempfile

import keras
import tensorflow as tf
from keras import layers

import virtualflow as vf

FEATURES = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
SHARDS = 4


def write_records(folder, images, labels):
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"{folder}/train-{shard}.tfrecord") as writer:
            for image, label in zip(images[shard::SHARDS], labels[shard::SHARDS], strict=True):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(tf.io.encode_png(image[..., None]).numpy())
                example.features.feature["label"].int64_list.value.append(int(label))
                writer.write(example.SerializeToString())
    return f"{folder}/train-*.tfrecord"


def decode_and_augment(record, seed):
    example = tf.io.parse_single_example(record, FEATURES)
    image = tf.image.resize_with_crop_or_pad(tf.io.decode_png(example["image"], channels=1), 32, 32)
    crop_seed, flip_seed = tf.unstack(tf.random.split(seed, 2))
    image = tf.image.stateless_random_crop(image, [28, 28, 1], crop_seed)
    return tf.image.stateless_random_flip_left_right(image, flip_seed), example["label"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--records", help="a glob pattern of files with the features image (PNG) and label")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

vf.init(seed=0)
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 3, strides=2, activation="relu"),
        layers.BatchNormalization(momentum=0.9),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

with tempfile.TemporaryDirectory() as folder:
    pattern = args.records or write_records(folder, *keras.datasets.fashion_mnist.load_data()[0])
    examples = vf.Examples(vf.TFRecords(pattern), decode_and_augment)
    history = vf.fit(model, examples, epochs=args.epochs, batch_size=256, virtual_nodes=8)
if vf.is_chief():
    model.save(vf.output_dir() / "model.keras")
