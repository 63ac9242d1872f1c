import numpy as np
import pandas as pd
import pytest

from tests.trainer.core.state.travel import travel


def mixed_frame():
    columns = {
        "loss": np.float32([0.5, np.nan]),
        "name": ["a", None],
        "count": pd.array([1, None], "Int64"),
        "kind": pd.Categorical(["y", "x"], ["y", "x"], ordered=True),
        "when": pd.to_datetime(["2026-01-02", None]),
        "anything": [[1, 2], {"a": 1}],
    }
    return pd.DataFrame(columns, pd.Index(["first", "second"], name="run"))


@pytest.mark.parametrize(
    "make",
    [
        mixed_frame,
        lambda: mixed_frame().set_index("kind", append=True),
        lambda: mixed_frame()[["loss", "loss"]],
        lambda: mixed_frame()[:0],
        lambda: mixed_frame()[[]],
        lambda: mixed_frame()["count"],
        lambda: pd.Series([1.0, 2.0], [3, 3]),
    ],
)
def test_a_data_frame_arrives_with_its_types_and_index(make):
    sent, received, before = travel(lambda owner: setattr(owner, "value", make()), lambda: type(make())())
    (pd.testing.assert_frame_equal if sent.ndim == 2 else pd.testing.assert_series_equal)(received, sent)
    assert received is before
