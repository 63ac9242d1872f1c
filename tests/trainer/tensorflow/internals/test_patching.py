import keras
import pytest

from virtualflow.backends.tensorflow.internals.patching import replaced


def test_an_attribute_of_the_object_and_one_of_its_class_are_both_put_back_after_an_error():
    layer = keras.layers.Dense(2)
    with pytest.raises(ZeroDivisionError), replaced(layer, "units", 5), replaced(layer, "call", len):
        assert (layer.units, layer.call) == (5, len)
        raise ZeroDivisionError
    assert layer.units == 2 and "call" not in vars(layer)


def test_keras_does_not_track_the_replacement():
    layer = keras.layers.Identity()
    with replaced(layer, "extra", keras.Variable(1.0)):
        assert layer.weights == []
