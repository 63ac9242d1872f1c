"""Batch normalization takes the whole batch if it is synchronized or its nodes have few rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Flaky, Relay, run_in
from tests.trainer.tensorflow.keras.parity import TOKENS, VALUES, X, assert_like_keras, regressor, step_of
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup


def normalized(**options):
    return regressor(
        layers.BatchNormalization(**options), layers.Dense(4, "tanh"), layers.BatchNormalization(**options)
    )


@pytest.mark.parametrize("virtual_nodes", quick_cases([6, 16], 0))
def test_nodes_of_few_rows_normalize_over_the_whole_batch(virtual_nodes):
    model, _ = assert_like_keras(normalized, X, VALUES, virtual_nodes=virtual_nodes, validation_data=(X, VALUES))
    assert (step_of(model).rounds, step_of(model, "test").rounds) == (6, 0)


@pytest.mark.slow
@pytest.mark.parametrize("only_ours", [{}, {"whole_batch_loss": False}])
def test_a_synchronized_layer_does_so_at_any_size(only_ours):
    options = {"batch_size": 32, "virtual_nodes": 2, "only_ours": only_ours}
    assert_like_keras(lambda: normalized(synchronized=True), X, VALUES, **options)


def test_nodes_of_16_rows_keep_to_their_own_and_a_smaller_batch_traces_again():
    layer = layers.BatchNormalization(momentum=0.0)
    model = keras.Sequential([keras.Input([5]), layer, layers.Dense(2)])
    model.compile("sgd", "mse")
    for rows, variance in (32, (X[:16].var(0) + X[16:32].var(0)) / 2), (31, X[:31].var(0)):
        vf.fit(model, X[:rows], VALUES[:rows], batch_size=rows, shuffle=False, virtual_nodes=2, verbose=0)
        np.testing.assert_allclose(layer.moving_variance, variance, atol=1e-6)


@pytest.mark.slow
def test_masked_layers_around_a_recurrent_one():
    def build():
        hidden = layers.BatchNormalization(), layers.GRU(4), layers.BatchNormalization(), layers.Dense(2)
        model = keras.Sequential([keras.Input([7]), layers.Embedding(9, 4, "random_normal", mask_zero=True), *hidden])
        model.compile("sgd", "mse")
        return model

    assert_like_keras(build, TOKENS[:32], VALUES[:32], epochs=1, tolerance=1e-4)


@pytest.mark.slow
def test_xla_and_16_bits():
    vf.init(xla=True)
    model, _ = assert_like_keras(lambda: regressor(layers.BatchNormalization()), X[:32], VALUES[:32], virtual_nodes=4)
    assert step_of(model).compiled == [True]
    keras.config.set_dtype_policy("mixed_float16")
    vf.init()
    assert_like_keras(lambda: regressor(layers.BatchNormalization()), X[:32], VALUES[:32], tolerance=3e-3)


@pytest.mark.slow
def test_the_bits_survive_interruptions_between_its_exchanges_and_a_replaced_worker():
    def script():
        model = regressor(layers.Dropout(0.3), layers.BatchNormalization())
        return vf.fit(model, X, VALUES, batch_size=16, virtual_nodes=4, verbose=0).history, vf.digest(model)

    before = Flaky.interruptions
    assert run_in(SoloGroup, script) == run_in(Flaky, script) == Relay(2)(script)
    assert Flaky.interruptions - before == 3 * 4 + 1


def test_running_out_of_memory_names_the_cures():
    class Full(SoloGroup):
        def sum(self, *arguments):
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    with pytest.raises(FatalError, match=r"Add workers.*fewer virtual nodes, or GroupNormalization") as error:
        run_in(Full, lambda: vf.fit(regressor(layers.BatchNormalization()), X, VALUES, virtual_nodes=4, verbose=0))
    assert error.value.reason == "OutOfMemory"
