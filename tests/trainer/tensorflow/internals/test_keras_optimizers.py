import re
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_optimizers
from virtualflow.backends.tensorflow.step.update import table_pass


def test_an_optimizer_knows_its_variables_and_its_schedule(model):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.Adam(schedule)
    optimizer.build(model.weights[::-1])
    assert list(map(id, keras_optimizers.optimized_variables(optimizer))) == list(map(id, model.weights[::-1]))
    assert keras_optimizers.learning_rate_source(optimizer) is schedule


def test_each_slot_is_tied_to_its_weight_although_one_name_starts_another():
    weights = [keras.Variable(np.zeros(2, np.float32), name=name) for name in ("w", "w_2")]
    optimizer = keras.optimizers.Adam()
    optimizer.build(weights)
    owners = [(slot.name, owner) for slot, owner in keras_optimizers.slot_owners(optimizer)]
    assert sorted((name, getattr(owner, "name", "")) for name, owner in owners) == [
        ("iteration", ""),
        ("learning_rate", ""),
        ("w_2_momentum", "w_2"),
        ("w_2_velocity", "w_2"),
        ("w_momentum", "w"),
        ("w_velocity", "w"),
    ]


def test_without_the_replica_sum_no_operation_takes_all_gradients():
    weights = [keras.Variable(1.0), keras.Variable(2.0)]
    optimizer = keras.optimizers.SGD(1.0)
    optimizer.build(weights)

    def trace():
        step = tf.function(lambda a, b: optimizer.apply([a, b], weights), autograph=False)
        return step.get_concrete_function(tf.TensorSpec([]), tf.TensorSpec([]))

    def joins(traced):
        first, second = ({op.name for op in tensor.consumers()} for tensor in traced.inputs[:2])
        return bool(first & second)

    with keras_optimizers.without_replica_sum(optimizer):
        ours = trace()
    ours(tf.constant(1.0), tf.constant(4.0))
    assert (joins(trace()), joins(ours)) == (True, False)
    assert [float(weight.numpy()) for weight in weights] == [0, -2]


def test_updating_the_pairs_one_by_one_changes_no_bit_of_clipping_decay_or_the_count():
    def after_two_steps(split):
        weights = [keras.Variable([1.0, 2.0]), keras.Variable(3.0)]
        optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5, global_clipnorm=1.0)

        def one_by_one(update, pairs):
            sizes.append(len(pairs))
            for pair in pairs:
                update([pair])

        with keras_optimizers.update_steps_wrapped(optimizer, one_by_one) if split else nullcontext():
            for _ in range(2):
                optimizer.apply([tf.constant([3.0, 4.0]), tf.constant(5.0)], weights)
        return [variable.numpy().tolist() for variable in (*weights, *optimizer.variables)]

    sizes = []
    assert after_two_steps(split=True) == after_two_steps(split=False)
    assert sizes == [2, 2]


def test_plain_sgd_changes_a_table_by_one_sparse_subtraction():
    table, optimizer, changes = keras.Variable(np.zeros([3, 1], np.float32)), keras.optimizers.SGD(0.5), []
    gradient = tf.IndexedSlices(tf.constant([[4.0]]), tf.constant([1]), tf.constant([3, 1]))
    with keras_optimizers.assign_sub_wrapped(optimizer, lambda assign_sub, variable, change: changes.append(change)):
        optimizer.apply([gradient], [table])
    assert [(change.indices.numpy().tolist(), change.values.numpy().tolist()) for change in changes] == [([1], [[2]])]
    assert not table.numpy().any()


def test_an_update_that_is_taken_is_not_applied_by_any_kind_of_optimizer():
    weight, taken = keras.Variable(1.0), []
    optimizers = [keras.optimizers.SGD(1.0), keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))]
    with keras_optimizers.updates_offered(lambda optimizer, pairs: taken.append(optimizer) or True):
        for optimizer in optimizers:
            optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert (taken, weight.numpy()) == (optimizers, 1)
    optimizers[0].apply([tf.constant(1.0)], [weight])
    assert weight.numpy() == 0


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_can_write_a_table_in_a_loop_without_xla_copying_it(amsgrad, monkeypatch):
    programs = []

    def compile_only(function, *arguments):
        program = tf.function(function, jit_compile=True, autograph=False)
        programs.append(program.experimental_get_compiler_ir(*arguments)("optimized_hlo"))

    def update(pairs):
        optimizer.update_step(*pairs[0], 0.1)

    table, optimizer = keras.Variable(tf.zeros([1000, 64])), keras.optimizers.Adam(amsgrad=amsgrad)
    optimizer.build([table])
    monkeypatch.setattr(table_pass, "call_compiled", compile_only)
    table_pass.update_in_one_pass(optimizer, update, tf.IndexedSlices(tf.ones([1, 64]), tf.constant([3])), table.value)
    assert " while(" in programs[0] and not re.search(r"f32\[1000,64\]\S* copy\(", programs[0])
