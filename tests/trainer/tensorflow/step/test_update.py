"""Applying the summed gradients, also where they are sparse or the update is compiled."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay, run_in
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, X, assert_like_keras, classifier, tagger
from virtualflow.backends.tensorflow.keras.variables import Variables
from virtualflow.backends.tensorflow.step.functions.graphs import operation_types
from virtualflow.backends.tensorflow.step.update import gradients, table_pass
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.summands import Rows


@pytest.fixture(autouse=True)
def small_variables_count_as_large(monkeypatch):
    monkeypatch.setattr(gradients, "LARGE", 20)


@pytest.mark.parametrize(
    "optimizer",
    quick_cases(
        [
            lambda: optimizers.AdamW(0.01, global_clipnorm=0.5, use_ema=True),
            lambda: optimizers.Nadam(optimizers.schedules.CosineDecay(0.01, 4), gradient_accumulation_steps=2),
            lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(0.01, momentum=0.5)),
        ],
        0,
    ),
    ids=["AdamW", "Nadam", "scaled RMSprop"],
)
def test_compiled_updates_match_keras(optimizer):
    model, _ = assert_like_keras(lambda: classifier(optimizer=optimizer()), X, CLASSES)
    [apply] = (phase.apply for phase in model._virtualflow_traces.by_kind["train"][1].phases)
    assert "_XlaMustCompile" in str(apply.traced.graph.as_graph_def())


def test_an_embeddings_gradient_travels_as_its_rows_and_matches_keras():
    sent = []

    class Watching(SoloGroup):
        def sum(self, *arguments):
            total = super().sum(*arguments)
            sent.extend(sorted(part.indexes.numpy()) for part in total.sums if isinstance(part, Rows))
            return total

    tokens = TOKENS % 5
    run_in(Watching, lambda: assert_like_keras(tagger, tokens, tokens[:, ::-1], epochs=1))
    assert sent == [sorted(set(tokens[start : start + 16].ravel())) for start in (0, 16, 32)]


@pytest.mark.parametrize("optimizer", [optimizers.Adam, lambda: optimizers.SGD(momentum=0.9, clipnorm=0.1)])
def test_rows_give_what_a_dense_gradient_gives_in_a_custom_step(optimizer, monkeypatch):
    def train():
        vf.init()
        model, chosen = keras.Sequential([keras.Input([7]), layers.Embedding(12, 4)]), optimizer()

        def step(tokens):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(tokens) - 1) ** 2)
            vf.apply_gradients(chosen, zip(tape.gradient(loss, model.weights), model.weights, strict=True))

        vf.train(step, TOKENS, state=[model, chosen], batch_size=16, epochs=2, virtual_nodes=6, verbose=0)
        return model.get_weights()[0]

    sparse = train()
    monkeypatch.setattr(gradients, "LARGE", 10**9)
    np.testing.assert_allclose(sparse, train(), atol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    quick_cases([optimizers.Adam, lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.1, 9), amsgrad=True)], 1),
    ids=["Adam", "AdamW"],
)
def test_one_pass_over_a_table_gives_the_bits_of_a_dense_gradient(optimizer, monkeypatch):
    def train():
        vf.init()
        model = keras.Sequential([keras.Input([7]), layers.Embedding(50, 24)])
        model.compile(optimizer(), "mse")
        vf.fit(model, TOKENS * 3, np.ones([*TOKENS.shape, 24]), batch_size=8, virtual_nodes=2, verbose=0)
        [apply] = (phase.apply for phase in model._virtualflow_traces.by_kind["train"][1].phases)
        is_dense = "UnsortedSegmentSum" in operation_types(apply.traced.graph)
        return is_dense, [each.numpy().tobytes() for each in (*model.weights, *model.optimizer.variables)]

    monkeypatch.setattr(table_pass, "ELEMENTS_AT_A_TIME", 8 * 24)
    is_dense, bits = train()
    monkeypatch.setattr(table_pass, "OPTIMIZERS", ())
    assert not is_dense and train() == (True, bits)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_snapshot_keeps_its_values_while_training_goes_on(optimizer):
    model, pairs = tagger(), []
    model.compile(optimizer, "sparse_categorical_crossentropy")

    def snapshot(batch, logs):
        pairs.append((Variables("model", model.weights).save()["values"], model.get_weights()))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=snapshot)
    vf.fit(model, TOKENS, TOKENS, batch_size=8, virtual_nodes=2, callbacks=[callback], verbose=0)
    assert len({saved[0].tobytes() for saved, _ in pairs}) == 5
    np.testing.assert_equal(*zip(*pairs, strict=True))


@pytest.mark.slow
def test_a_newcomers_warm_up_update_leaves_no_trace():
    def script():
        model = tagger()
        vf.fit(model, TOKENS, TOKENS, batch_size=8, virtual_nodes=3, verbose=0)
        return vf.digest(model)

    class AlreadyTraining(SoloGroup):
        def run(self, task):
            task.prepare(lambda: task.data_position)
            return super().run(task)

    assert run_in(AlreadyTraining, script) == Relay(2)(script) == Relay()(script)


@pytest.mark.parametrize(
    "write",
    [
        lambda v: None,
        lambda v: v.assign_add(tf.ones([32, 16])),
        lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([1, 16]), [3])),
        lambda v: v[5].assign(tf.zeros([16])),
    ],
)
def test_loading_a_snapshot_undoes_any_write(write):
    values = np.arange(512, dtype="float32").reshape(32, 16)
    part = Variables("model", [variable := tf.Variable(values)])
    saved = part.save()
    write(variable)
    part.load(saved)
    np.testing.assert_array_equal(variable, values)
