"""Trains a masked Transformer language model over bytes, on sentences of different lengths.

The default text is the Python language reference, which ships with Python (Python Software Foundation, PSF licence).
The loss counts only the hidden bytes, of which each virtual node has a different number.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf

LENGTH, WIDTH = 96, 64
PADDING, HIDDEN = 0, 256


def encode(text):
    sentences = [sentence.encode()[:LENGTH] for sentence in re.split(r"(?<=\.) ", " ".join(text.split()))]
    padded = [sentence.ljust(LENGTH, b"\0") for sentence in dict.fromkeys(sentences) if len(sentence) > 20]
    return np.frombuffer(b"".join(padded), np.uint8).reshape(-1, LENGTH).astype("int32")


def hide_some(tokens, seed):
    hidden = (tf.random.stateless_uniform([LENGTH], seed) < 0.15) & (tokens != PADDING)
    return tf.where(hidden, HIDDEN, tokens), tf.where(hidden, tokens, PADDING)


class TokensAndPositions(layers.Layer):
    """Embeds each byte, and adds an embedding of its position."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(HIDDEN + 1, WIDTH), layers.Embedding(LENGTH, WIDTH)

    def call(self, tokens):
        return self.tokens(tokens) + self.positions(ops.arange(LENGTH))


def build_model(blocks):
    tokens = keras.Input([LENGTH], dtype="int32")
    visible = ops.not_equal(tokens, PADDING)[:, None, :]
    x = TokensAndPositions()(tokens)
    for _ in range(blocks):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(normal, normal, attention_mask=visible)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(tokens, layers.Dense(HIDDEN)(layers.LayerNormalization()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=PADDING)
    model.compile(keras.optimizers.AdamW(0.002, global_clipnorm=1.0), loss)
    return model


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
parser.add_argument("--sentences", type=int, help="use only this many sentences")
parser.add_argument("--blocks", type=int, default=2)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

vf.init(seed=0)
text = args.text.read_text(encoding="utf-8") if args.text else " ".join(topics[name] for name in sorted(topics))
sentences = encode(text)[: args.sentences]
held_out = len(sentences) // 10
model = build_model(args.blocks)
history = vf.fit(
    model,
    vf.Examples(sentences[held_out:], hide_some),
    validation_data=vf.Examples(sentences[:held_out], hide_some),
    epochs=args.epochs,
    batch_size=32,
    virtual_nodes=4,
)
if vf.is_chief():
    model.save_weights(vf.output_dir() / "model.weights.h5")
