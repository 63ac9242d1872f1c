import pytest

from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.random_scripts import outcome


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", quick_cases(range(12), 1, 4, 6))
def test_a_random_script_trains_as_in_keras(seed):
    assert outcome(seed).startswith("equal")
