import pytest

import virtualflow.torch as vf
from virtualflow.backends.torch.loop import current


@pytest.fixture(autouse=True)
def fresh_runtime():
    vf.init()
    yield
    current.running = None
