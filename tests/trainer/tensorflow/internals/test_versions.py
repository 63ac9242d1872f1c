import keras
import pytest
import tensorflow as tf
from keras.src.backend.common import masking

from virtualflow.backends.tensorflow.internals import versions


def test_these_versions_are_tested_and_have_every_private_name():
    assert (versions.untested_versions(), versions.missing_names()) == ([], [])


def test_an_untested_version_that_has_everything_gets_a_warning(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.23.0-rc1")
    with pytest.warns(UserWarning, match=r"not tested with tensorflow 2.23.0-rc1 \(tested: 2.19 to 2.22\)"):
        versions.check_versions()


def test_an_untested_version_is_refused_with_all_that_it_lacks(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.14.0")
    monkeypatch.delattr(masking, "get_keras_mask")
    monkeypatch.setitem(versions.PRIVATE_NAMES, "keras.src.gone", "thing")
    with pytest.raises(
        ImportError, match=r"keras 3.14.0 .* misses: \S+masking.get_keras_mask, keras.src.gone.thing\.$"
    ):
        versions.check_versions()
