import pytest

from tests.trainer.tensorflow.keras.random_scripts import outcome


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_script_trains_as_in_keras(seed):
    assert outcome(seed).startswith("equal")
