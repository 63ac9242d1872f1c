import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from virtualflow.core.errors import FatalError
from virtualflow.core.tracebacks import FILTERING_VARIABLE

X, Y = np.zeros((8, 4), "float32"), np.zeros(8, "int32")


@pytest.fixture(autouse=True)
def filtering(monkeypatch):
    monkeypatch.delenv(FILTERING_VARIABLE)


def ours(model, x, y):
    vf.fit(model, x, y, virtual_nodes=2, verbose=0)


def theirs(model, x, y):
    model.fit(x, y, verbose=0)


def printed(kind, fit, x, y):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(kind) as caught:
        fit(model, x, y)
    return "".join(traceback.format_exception(caught.value))


def test_a_wrong_shape_takes_no_more_lines_than_in_keras():
    text = printed(ValueError, ours, X[:, :3], Y)
    assert "vf.fit(model" in text and "expected axis -1 of input shape to have value 4" in text
    assert text.count("\n") <= printed(ValueError, theirs, X[:, :3], Y).count("\n")


def test_an_error_of_the_running_graph_lists_none_of_our_frames():
    text = printed(tf.errors.InvalidArgumentError, ours, X, Y + 7)
    assert "Detected at node" in text and ", in sparse_categorical_crossentropy" in text
    assert "virtualflow/backends" not in text


def test_a_refusal_has_only_the_scripts_frames():
    text = printed(FatalError, ours, X, Y[:5])
    assert text.count("  File ") == text.count(__file__) == 2


@pytest.mark.parametrize("switch", ["ours", "Keras's"])
def test_either_switch_shows_all_frames(switch, monkeypatch, request):
    if switch == "ours":
        monkeypatch.setenv(FILTERING_VARIABLE, "off")
    else:
        request.addfinalizer(keras.config.enable_traceback_filtering)
        keras.config.disable_traceback_filtering()
    assert "keras/fit.py" in printed(FatalError, ours, X, Y[:5])
