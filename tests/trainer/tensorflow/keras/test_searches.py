"""KerasTuner, in a job whose worker is replaced by one that has none of its files."""

import keras
import keras_tuner
import pytest

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import VALUES, X, regressor
from tests.trainer.tensorflow.keras.reruns import run
from virtualflow.core.errors import FatalError


class Regressors(keras_tuner.HyperModel):
    def build(self, hp):
        model = regressor()
        model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.01, 0.1])), "mse")
        return model

    def fit(self, hp, model, *data, **options):
        return vf.fit(model, *data, virtual_nodes=2, **options)


def tuner_in(folder, **options):
    # The first epoch has the highest loss, so its weights have to outlast the later ones.
    return keras_tuner.GridSearch(Regressors(), keras_tuner.Objective("loss", "max"), directory=folder, **options)


def best_weights(tuner):
    return [[weight.tolist() for weight in model.get_weights()] for model in tuner.get_best_models(2)]


def search(folder):
    tuner = tuner_in(folder, overwrite=True)
    tuner.search(X, VALUES, batch_size=16, epochs=2, verbose=0)
    return best_weights(tuner)


@pytest.mark.slow
def test_a_search_that_resumes_in_its_second_trial_has_each_trials_best_weights(tmp_path):
    expected = search(tmp_path / "plain")
    run(tmp_path / "job", lambda: search(tmp_path / "search"), stop_at=10)
    assert not (tmp_path / "search").exists()

    assert run(tmp_path / "job", lambda: search(tmp_path / "search")) == expected
    assert best_weights(tuner_in(tmp_path / "search")) == expected
    assert run(tmp_path / "job", lambda: tuner_in(tmp_path / "search").oracle.trials) == {}
    with pytest.raises(FatalError, match="holds files that no job has written"):
        run(tmp_path / "job", lambda: tuner_in(tmp_path / "plain"))
