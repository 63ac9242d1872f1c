"""Gradients that leave during the backward pass."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import run_in
from tests.trainer.tensorflow.keras.parity import assert_like_keras
from virtualflow.backends.tensorflow.step import tracer
from virtualflow.backends.tensorflow.step.functions.function import trace_own
from virtualflow.backends.tensorflow.step.functions.gradient_hooks import HookedFunction
from virtualflow.core import runtime
from virtualflow.core.executor import Executor
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.task import NO_OVERLAP, Interrupted, Total

RANDOM = np.random.default_rng(0)
TOKENS, LABELS = RANDOM.integers(0, 50, (40, 6)), RANDOM.integers(0, 3, 40)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("virtualflow.core.buckets._LEAST_BUCKET", 256)
    monkeypatch.setattr(tracer, "LEAST_COMPILED_BUCKET", 1024)


def deep(optimizer=None, attention=True):
    tokens = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(50, 16)(tokens)
    if attention:
        hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(2, 8)(hidden, hidden))
    hidden = layers.GlobalAveragePooling1D()(hidden)
    for _ in range(4):
        hidden = layers.Dense(32, activation="tanh")(hidden)
    model = keras.Model(tokens, layers.Dense(3, activation="softmax")(hidden))
    model.compile(optimizer or optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def trained(optimizer=None, attention=True):
    """Trains on whole batches only, since XLA would compile every program again for a short one."""
    model = deep(optimizer and optimizer(), attention)
    history = vf.fit(model, TOKENS[:32], LABELS[:32], batch_size=16, virtual_nodes=2, verbose=0)
    return vf.digest(model), history.history


def one_thread():
    executor = Executor(runtime.current().executor.backend)
    executor.count = 1
    return executor


class Offering(SoloGroup):
    """Notes which vectors were offered together, and checks them against the final sums."""

    offers = None

    def sum(self, compute, words=(), overlap=NO_OVERLAP):
        offered = []
        [sums] = one_thread().sums(compute, self.nodes, len(self.nodes), lambda _, vectors: offered.append(vectors))
        assert {place: id(v) for each in offered for place, v in each.items()} == dict(enumerate(map(id, sums)))
        if overlap.buckets:
            Offering.offers = list(map(sorted, offered)), list(map(sorted, overlap.buckets))
        return Total(sums, [list(words)])


@pytest.mark.parametrize("xla", quick_cases([False, True], 0))
def test_each_bucket_is_handed_over_by_itself_and_no_bit_depends_on_who_listens(xla, monkeypatch):
    init = vf.init
    monkeypatch.setattr(vf, "init", lambda: init(xla=xla))
    assert run_in(Offering, trained) == run_in(SoloGroup, trained)
    offers, buckets = Offering.offers
    assert len(buckets) >= 3 and sorted(offers[:-1]) == sorted(buckets)


def test_the_backward_pass_waits_for_each_hook():
    kernels = [tf.Variable(tf.ones([4, 4])) for _ in range(3)]

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(x @ kernels[0] @ kernels[1] @ kernels[2])
        return tape.gradient(loss, kernels)

    traced = trace_own(gradients, specs := [tf.TensorSpec([2, 4])])
    graph = HookedFunction(traced, traced, specs, [[2], [1]])._function.traced.graph
    hooks = [operation for operation in graph.get_operations() if operation.type == "If"]
    products = [operation for operation in graph.get_operations() if operation.type == "MatMul"]
    awaited = [source.op for product in products for hook in product.control_inputs for source in hook.inputs]
    assert len(hooks) == 2 and set(awaited) == set(hooks)


@pytest.mark.slow
def test_a_node_that_is_cut_into_programs_matches_keras():
    vf.init(xla=True)
    model, _ = assert_like_keras(deep, TOKENS, LABELS, epochs=1)
    [nodes] = (phase.nodes for phase in model._virtualflow_traces.by_kind["train"][1].phases)
    assert nodes.function.compiled
    assert {len(variant._programs) for variant in nodes.function._variants.values()} == {len(nodes.buckets) + 1}


class BreakingWire(SoloGroup):
    """Each sum of gradients fails once, after all its buckets have been made."""

    failures = 0

    def sum(self, compute, words=(), overlap=NO_OVERLAP):
        total = super().sum(compute, words)
        self._fails = bool(overlap.buckets) and not getattr(self, "_fails", False)
        if self._fails:
            BreakingWire.failures += 1
            raise Interrupted
        return total

    def run(self, task):
        task.prepare(lambda: None)
        task.begin(self)
        while not task.done:
            before = vf.digest(task.model)
            try:
                task.advance(self)
            except Interrupted:
                assert vf.digest(task.model) == before
        return task.finish(self)


@pytest.mark.slow
def test_a_sum_that_is_interrupted_changes_no_weight():
    def script():
        return trained(lambda: optimizers.AdamW(use_ema=True), attention=False)

    assert run_in(BreakingWire, script) == run_in(SoloGroup, script)
    assert BreakingWire.failures == 2
