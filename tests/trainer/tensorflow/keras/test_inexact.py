"""What `vf.init(exact=False)` changes, and what it leaves alone."""

import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, X, assert_like_keras, classifier, tagger
from virtualflow.core import runtime


def is_xla(model):
    return model._virtualflow_traces.by_kind["train"][1].compiled[0]


@pytest.mark.slow
def test_an_inexact_run_has_the_same_mathematics_and_may_use_xla():
    vf.init(exact=False)
    model, _ = assert_like_keras(lambda: tagger(jit_compile=True), TOKENS, TOKENS, batch_size=18, epochs=1)
    assert is_xla(model)
    np.testing.assert_allclose(vf.predict(model, TOKENS, verbose=0), model(TOKENS), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Model doesn't support")
def test_an_exact_run_on_cpus_leaves_xla_out():
    model = classifier(jit_compile=True)
    vf.fit(model, X, CLASSES, verbose=0)
    assert runtime.current().exact and not is_xla(model)


def test_an_error_in_a_step_names_the_line_that_made_the_operation():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)embedding\.py.*is not in \[0, 9\)"):
        vf.fit(tagger(), TOKENS + 9, TOKENS, verbose=0)
