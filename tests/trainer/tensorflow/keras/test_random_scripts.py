import pytest

from tests.harness.sampling import sweep
from tests.trainer.tensorflow.keras.random_scripts import outcome


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", sweep(12, quick=[1], slow=[0, 2, 4, 6]))
def test_a_random_script_trains_as_in_keras(seed):
    assert outcome(seed).startswith("equal")
