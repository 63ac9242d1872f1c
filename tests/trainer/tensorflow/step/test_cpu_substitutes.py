"""The quicker substitutes for TensorFlow's CPU kernels, which must give the same bits."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import step_of
from virtualflow.backends.tensorflow.internals.tf_ops import uses_onednn
from virtualflow.backends.tensorflow.step.functions import cpu_substitutes
from virtualflow.backends.tensorflow.step.functions.graphs import operation_types

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def compare_gradients(function, inputs, upstream):
    """Asserts equal bits with and without the substitutes, and returns whether one was used."""

    def gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = function(*inputs)
        return tape.gradient(result, inputs, tf.constant(upstream))

    specs = [tf.TensorSpec([None, *each.shape[1:]] if each.ndim > 2 else each.shape) for each in inputs]
    bits = []
    for context in (nullcontext, cpu_substitutes.quicker_on_cpu):
        with context():
            traced = tf.function(lambda *inputs: gradients(*inputs), autograph=False).get_concrete_function(*specs)
        bits.append([each.numpy() for each in traced(*map(tf.constant, inputs))])
    for plain, quick in zip(*bits, strict=True):
        if uses_onednn():  # Its kernels are other ones, and no substitute is used beside them.
            np.testing.assert_allclose(plain, quick, atol=1e-3)
        else:
            assert plain.tobytes() == quick.tobytes()
    return any("_XlaMustCompile" in op.node_def.attr for op in traced.graph.get_operations())


def is_product_substituted(left, right):
    return compare_gradients(tf.matmul, [normal(*left), normal(*right)], normal(*left[:-1], right[-1]))


@pytest.mark.parametrize("rows", [2, 5, 32])
def test_transposing_a_large_kernel_first_changes_no_bit(rows):
    assert is_product_substituted((rows, 1100), (1100, 1000))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("left", "right"),
    [((64, 128), (128, 128)), ((17, 601), (601, 333)), ((4, 64, 32), (4, 32, 64)), ((8, 37, 29), (8, 29, 23))],
)
def test_batched_products_keep_their_bits_whichever_kernel_is_chosen(rows, left, right):
    is_product_substituted((rows, *left), (rows, *right) if len(right) > 2 else right)


@pytest.mark.parametrize("is_alike", [True, False])
def test_xla_takes_over_a_batched_product_only_if_it_adds_alike(is_alike):
    def multiply(x, y, adj_x, adj_y, **options):
        return x[..., :1] + y[..., :1] + (0.0 if is_alike or tf.executing_eagerly() else 1e-6)

    spec = tf.TensorSpec([None, 64, 64])
    assert (cpu_substitutes._product_alike(multiply, spec, spec, True, False) is not None) == is_alike


@pytest.mark.parametrize(
    ("window", "strides", "padding", "is_substituted"),
    [
        (2, 2, "VALID", True),
        ((3, 5), (3, 5), "SAME", True),
        ((4, 1), (4, 1), "VALID", True),
        (2, 2, "SAME", False),
        (3, 2, "VALID", False),
    ],
)
def test_the_gradient_of_max_pooling_keeps_its_bits_also_where_values_tie(window, strides, padding, is_substituted):
    def pooled(images):
        return tf.nn.max_pool2d(images, window, strides, padding)

    special = [] if uses_onednn() else [-0.0, np.nan, np.inf, -np.inf]
    images = RANDOM.choice(np.float32([0, 1, 1, 2, -1, *special]), (9, 15, 25, 11))
    upstream = RANDOM.choice(np.float32([*normal(9), *special[::2]]), pooled(images).shape)
    assert compare_gradients(pooled, [images], upstream) == is_substituted


def test_lengths_that_follow_the_data_share_a_few_programs_and_keep_their_bits():
    def gradient(images, mask):
        with tf.GradientTape() as tape:
            tape.watch(images)
            chosen = tf.boolean_mask(images, mask)
            total = tf.reduce_sum(tf.nn.max_pool2d(chosen @ chosen, 2, 2, "VALID") ** 2)
        return tf.convert_to_tensor(tape.gradient(total, images))

    images, masks = tf.constant(normal(40, 4, 32, 32)), [tf.range(40) < count for count in [0, *range(33, 41)]]
    plain = tf.function(gradient, autograph=False).get_concrete_function(images, masks[0])
    with cpu_substitutes.quicker_on_cpu():
        quick = tf.function(lambda *both: gradient(*both), autograph=False).get_concrete_function(images, masks[0])
    compiled = [op for op in quick.graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]
    operands = [tensor for op in compiled for tensor in op.inputs]
    given = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(quick.graph.as_graph_def(), name=""), [])
    given = given.prune([each.name for each in quick.inputs], [each.name for each in operands])

    assert compiled and {each.shape[0] for mask in masks for each in given(images, mask)} == {0, 40}
    np.testing.assert_array_equal(quick(images, masks[0]), 0 * images)  # With oneDNN, `plain` would abort on no rows.
    for mask in masks[1:]:
        np.testing.assert_allclose(quick(images, mask), plain(images, mask), rtol=0, atol=0.1 * uses_onednn())


def test_a_gradient_of_a_gradient_keeps_its_bits_also_where_the_first_is_zero():
    images, kernel = tf.constant(normal(9, 8, 8, 64)), tf.constant(normal(64, 64))

    def slopes(weights):
        with tf.GradientTape() as tape:
            tape.watch(images)
            pooled = tf.nn.max_pool2d(images @ kernel, 2, 2, "VALID")
            critic = tf.reduce_sum(pooled * weights)
        return tape.gradient(critic, images)

    assert compare_gradients(slopes, [np.maximum(normal(4, 64), 0)], normal(*images.shape))


def test_a_node_that_is_cut_into_rounds_keeps_its_bits(monkeypatch):
    def train():
        vf.init()
        stack = layers.Conv2D(4, 1), layers.BatchNormalization(), layers.MaxPooling2D(), layers.Flatten()
        model = keras.Sequential([keras.Input((32, 32, 1)), *stack, layers.Dense(1)])
        model.compile("sgd", "mse")
        vf.fit(model, images, images[:, 0, 0], batch_size=6, virtual_nodes=2, verbose=0)
        assert step_of(model).rounds
        return vf.digest(model), "MaxPoolGrad" in operation_types(step_of(model).graphs[0])

    images = normal(6, 32, 32, 1)
    digest, is_plain = train()
    monkeypatch.setattr(cpu_substitutes, "LARGE_EXAMPLE", 10**9)
    assert is_plain == uses_onednn() and train() == (digest, True)
