from types import SimpleNamespace

import pytest

from virtualflow.engines.choice import Engines
from virtualflow.errors import FatalError

ENGINES = Engines(host=SimpleNamespace(), nccl=SimpleNamespace())


def hello(uuid, version="2.23.4"):
    return {"nccl": {"uuid": uuid, "version": version}}


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (hello("b"), None),
        (hello("a"), "workers 3 and 7 share a GPU"),
        (hello("b", "2.27.0"), "the workers have NCCL 2.23.4 and 2.27.0"),
        ({"nccl": None}, "worker 7 has no GPU"),
        ({"numerics": {"GPU": ""}}, "worker 7 has no GPU"),
    ],
)
def test_a_group_uses_nccl_only_if_it_works_between_all_members(other, reason):
    assert ENGINES.why_not_nccl({3: hello("a"), 7: other}) == reason


def test_a_worker_of_the_last_release_on_a_gpu_is_named_and_not_waited_for():
    with pytest.raises(FatalError, match=r"Worker 7 runs VirtualFlow 0\.2\.0 .* suspend"):
        ENGINES.why_not_nccl({3: hello("a"), 7: {"numerics": {"GPU": "A100"}}})
