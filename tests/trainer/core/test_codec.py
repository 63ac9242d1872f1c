import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

from virtualflow.core import codec


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, True], 3: ("tuple", b"\0bytes"), "array": {"dict": "not an outline"}},
        [float("nan"), float("-inf"), 2**70, "\udc80"],
        np.arange(6, dtype="float32").reshape(2, 3).T,
        np.zeros((0, 3), "int64"),
        np.array(7, "uint8"),
        np.float32(0.1),
        np.array([1.5], ml_dtypes.bfloat16),
        np.array([True, False]),
        np.array(["text", "ü"]),
        np.array([[b"a"], [b"bc"]], object),
    ],
    ids=repr,
)
def test_values_come_back_with_their_types(value):
    assert repr(codec.from_bytes(codec.to_bytes(value) + b"padding")) == repr(value)


def test_objects_are_refused_rather_than_pickled():
    with pytest.raises(TypeError, match="A set cannot be part of the training state"):
        codec.encode({"seen": {1}})


def test_a_state_that_has_been_sent_or_received_is_freed_at_once():
    sent, data = np.zeros(3), np.frombuffer(codec.to_bytes([np.zeros(3)]), np.uint8)
    alive = [weakref.ref(sent), weakref.ref(data)]
    gc.disable()
    try:
        codec.to_frames({"weights": [sent]})
        codec.from_bytes(data.data)
        del sent, data
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
