import keras

from virtualflow.backends.tensorflow.internals.keras_saving import weights_file_groups
from virtualflow.core.internals.attributes import (
    attach,
    attached,
    attached_or_set,
    detach,
    is_attachment,
)


def test_a_value_stays_until_it_is_detached(model):
    before = set(vars(model))
    assert (attached_or_set(model, "note", 1), attached_or_set(model, "note", 2), attached(model, "note")) == (1, 1, 1)
    assert [name for name in vars(model) if is_attachment(name)] == list(set(vars(model)) - before)
    detach(model, "note")
    assert attached(model, "note", "gone") == "gone"


def test_keras_neither_tracks_nor_saves_a_layer_that_is_attached_through_its_method(model):
    other = keras.layers.Dense(1)
    other.build([None, 3])
    before = list(weights_file_groups(model, []))
    attach(model, "other", other.call)
    assert (len(model.weights), list(weights_file_groups(model, []))) == (2, before)
