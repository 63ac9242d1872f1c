"""A model that is cut into pipeline stages trains as the uncut one does."""

import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, X, assert_same_weights, classifier, tagger, twins
from virtualflow.backends.tensorflow.keras.tasks import training_task
from virtualflow.backends.tensorflow.keras.tracing.compilation import compiled_step
from virtualflow.backends.tensorflow.keras.tracing.partitioning import partition
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.core.errors import FatalError

FIT = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0, "virtual_nodes": 6}


def skipping(optimizer="adam", noisy=False):
    """Returns a model in which `a` feeds `b` in its own stage, and also `c` and the sum beyond the cuts."""
    inputs = keras.Input([5])
    a = layers.Dense(6, "tanh", name="a", kernel_regularizer="l2")(inputs)
    b = layers.Dense(6, "tanh", name="b")(a)
    if noisy:
        b = layers.Dropout(0.3)(layers.BatchNormalization(name="norm")(b))
    c = layers.Dense(6, "tanh", name="c")(layers.Concatenate(name="both")([a, b]))
    model = keras.Model(inputs, layers.Dense(3, "softmax", name="d")(c + a))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def homes(model):
    """Returns the devices of each layer's weights, and of the optimizer's state for them."""
    found = {}
    for weight in model.weights:
        slots = [slot for slot in model.optimizer.variables if slot.name.startswith(weight.path.replace("/", "_"))]
        assert slots or not weight.trainable
        places = found.setdefault(weight.path.split("/")[-2], set())
        places.update(int(variable.value.handle.device[-1]) for variable in (weight, *slots))
    return {name: places.pop() if len(places) == 1 else places for name, places in found.items()}


@pytest.mark.slow
def test_a_cut_model_with_skip_connections_trains_and_infers_as_the_uncut_one(devices):
    devices(3)
    theirs, ours = twins(lambda: skipping(keras.optimizers.Adam(global_clipnorm=0.1)))
    head = keras.Model(ours.input, ours.get_layer("c").output)
    head.predict(X, verbose=0)
    options = {name: value for name, value in FIT.items() if name != "virtual_nodes"}
    expected = theirs.fit(X, CLASSES, validation_split=0.2, **options).history
    history = vf.fit(ours, X, CLASSES, validation_split=0.2, stages=["b", "c"], **FIT).history

    assert homes(ours) == {"a": 0, "b": 0, "c": 1, "d": 2}
    assert_same_weights(ours, theirs)
    np.testing.assert_allclose(history["val_loss"], expected["val_loss"], rtol=1e-5)
    np.testing.assert_allclose(vf.predict(ours, X, verbose=0), theirs(X), atol=1e-5)
    # A model that shares the layers reads the moved weights, though it was traced before.
    hidden = keras.Model(theirs.input, theirs.get_layer("c").output)(X)
    for predicted in (head.predict(X, verbose=0), vf.predict(head, X, verbose=0, virtual_nodes=3)):
        np.testing.assert_allclose(predicted, hidden, atol=1e-5)


def test_each_stage_computes_its_own_gradients_and_update(devices, monkeypatch):
    devices(3)
    steps = []
    monkeypatch.setattr(training_task, "compiled_step", lambda *a: steps.append(compiled_step(*a)) or steps[-1])
    given = []
    monkeypatch.setattr(CompiledStep, "warm_up", lambda *_: None)
    model = skipping()
    vf.fit(model, X, CLASSES, stages=["b", "c"], **FIT)
    [phase] = steps[0].phases
    nodes, apply = phase.nodes, phase.apply

    products = [op for op in nodes.function.traced.graph.get_operations() if op.type == "MatMul"]
    assert sum(op.name.startswith("gradient_tape") for op in products) == 7
    assert {(op.name.split("/")[-3 if "grad" in op.name else -2][0], op.device[-1]) for op in products} == set(
        zip("abcd", "0012", strict=True)
    )
    update = apply.traced.graph.get_operations()
    for kind in ("Square", "Sqrt"):  # Adam squares a gradient, and takes the root of its state.
        assert [op.device[-1] for op in update if op.type == kind and op.outputs[0].shape.rank] == list("00001122")
    assert all(len(op.inputs) == 1 for op in update if op.type.startswith("Identity"))

    monkeypatch.setattr(type(apply), "__call__", noting(type(apply).__call__, apply, given))
    vf.fit(model, X, CLASSES, stages=["b", "c"], **FIT)
    assert set(given) == {("0", "1", "2")}


def noting(call, function, given):
    def noted(self, *sums):
        if self is function:
            given.append(tuple(vector.backing_device[-1] for vector in sums))
        return call(self, *sums)

    return noted


@pytest.mark.slow
def test_neighbouring_stages_share_a_device_and_the_bits_stay(devices):
    found = []
    for count in (3, 2, 1):
        devices(count)
        model = skipping(keras.optimizers.SGD(momentum=0.5), noisy=True)
        vf.fit(model, X, CLASSES, stages=["b", "c"], **FIT)
        found.append((list(homes(model).values()), vf.digest(model)))
    assert [places for places, _ in found] == [[0, 0, 1, 1, 2], [0, 0, 0, 0, 1], [0] * 5]
    assert len({digest for _, digest in found}) == 1


@pytest.mark.slow
def test_a_later_fit_moves_weights_and_optimizer_state_to_its_own_stages(devices):
    def script(*cuts):
        model, seen = skipping(keras.optimizers.SGD(momentum=0.5)), []
        for stages in cuts:
            vf.fit(model, X, CLASSES, stages=stages, **FIT)
            seen.append(list(homes(model).values()))
        return model, seen

    devices(2)
    ours, seen = Relay(2, 10)(lambda: script(None, ["a"], ["c"], None))
    assert seen == [[0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]]
    devices(1)
    assert_same_weights(ours, script(None, None, None, None)[0])


def masked():
    return tagger(), TOKENS, TOKENS


def half_precision():
    keras.config.set_dtype_policy("mixed_float16")
    return classifier(optimizer="adam"), X, CLASSES


def unbuilt():
    model = keras.Sequential([layers.Dense(6), keras.Sequential([layers.Dense(4), layers.Dense(3, "softmax")])])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model, X, CLASSES


def large_table():
    model = keras.Sequential(
        [keras.Input([7]), layers.Identity(), layers.Embedding(2**18, 4), layers.Dense(9, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model, TOKENS, TOKENS


@pytest.mark.parametrize("build", quick_cases([masked, half_precision, unbuilt, large_table], 2))
def test_other_models_agree_with_the_uncut_one(devices, build):
    models = []
    for stages in (None, 3 if build is large_table else 2):
        devices(3 if stages else 1)
        model, x, y = build()
        vf.fit(model, x, y, stages=stages, **FIT)
        models.append(model)
    assert not model.weights[-1].value.device.endswith(":0")
    assert_same_weights(*models, tolerance=1e-4)


def test_virtual_nodes_are_in_several_stages_at_once_but_no_more_than_the_devices(devices):
    devices(2)
    inside, seen, lock = [0, 0], set(), threading.Lock()

    def occupy(stage, x):
        for change in (1, -1):
            with lock:
                inside[stage] += change
                seen.add(tuple(inside))
            time.sleep((change > 0) * np.random.default_rng().uniform(0, 0.02))
        return x

    class Occupy(layers.Layer):
        def call(self, x):
            noted = tf.numpy_function(lambda v: occupy(int(self.name[-1]), v), [x], x.dtype, stateful=False)
            return x + 0 * tf.stop_gradient(tf.ensure_shape(noted, x.shape))

    model = classifier(Occupy(name="in_0"), Occupy(name="in_1"))
    vf.fit(model, X, CLASSES, stages=["in_0"], whole_batch_loss=False, **FIT)
    assert (1, 1) in seen and max(map(sum, seen)) == 2


def test_balanced_cuts_weigh_weights_and_arithmetic():
    def sizes(stages, *parts):
        return [len(own) for own in partition(keras.Sequential(list(parts)), stages)]

    assert sizes(3, keras.Input([8]), *[layers.Dense(8) for _ in range(6)]) == [2, 2, 2]
    assert sizes(2, keras.Input([99]), layers.Dense(8), *[layers.Dense(8) for _ in range(5)]) == [1, 5]
    assert sizes(4, keras.Input([8]), layers.ReLU(), layers.ReLU(), layers.ReLU(), layers.Dense(99)) == [1, 1, 1, 1]
    # The convolutions do nearly all the arithmetic, and the last layer has nearly all the weights.
    convolutions = [layers.Conv2D(8, 3, padding="same") for _ in range(4)]
    assert sizes(2, keras.Input([32, 32, 8]), *convolutions, layers.Flatten(), layers.Dense(10))[0] in (4, 5)


def test_a_cut_may_lie_inside_or_after_a_nested_model():
    inner = keras.Sequential([layers.Dense(4, name="first"), layers.Dense(4)], name="inner")
    model = keras.Sequential([keras.Input([5]), inner, layers.Dense(3), layers.Dense(3)])
    assert [len(own) for own in partition(model, ["inner", "first"])] == [1, 1, 2]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["bth"], "Did you mean 'both'"),
        (["d"], "ends the model"),
        (["a", "a"], "cuts twice"),
        ("a", "Pass a list"),
        (0, "from 1 to the model's 5 layers"),
        (True, "stages is True"),
    ],
)
def test_a_bad_cut_is_named(stages, message):
    with pytest.raises(FatalError, match=message):
        vf.fit(skipping(), X, CLASSES, stages=stages, **FIT)


def test_a_subclassed_model_cannot_be_cut():
    class Own(keras.Model):
        pass

    (model := Own()).compile("sgd", "mse")
    with pytest.raises(FatalError, match="Sequential or Functional model, and Own is neither"):
        vf.fit(model, X, CLASSES, stages=2, **FIT)


def test_spare_devices_get_a_warning(devices, capsys):
    devices(3)
    vf.fit(classifier(), X, CLASSES, stages=2, **FIT)
    assert "3 devices but the model 2 stages" in capsys.readouterr().err
