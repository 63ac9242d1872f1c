import pytest

from virtualflow.engines.connector import why_not_nccl
from virtualflow.errors import FatalError
from virtualflow.protocol.board_messages import Hello


def hello(uuid, version="2.23.4"):
    return Hello.model_construct(nccl={"uuid": uuid, "version": version})


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (hello("b"), None),
        (hello("a"), "workers 3 and 7 share a GPU"),
        (hello("b", "2.27.0"), "the workers have NCCL 2.23.4 and 2.27.0"),
        (Hello.model_construct(nccl=None), "worker 7 has no GPU"),
        (Hello.model_construct(numerics={"GPU": ""}), "worker 7 has no GPU"),
    ],
)
def test_a_group_uses_nccl_only_if_it_works_between_all_members(other, reason):
    assert why_not_nccl({3: hello("a"), 7: other}) == reason


def test_a_worker_of_the_last_release_on_a_gpu_is_named_and_not_waited_for():
    with pytest.raises(FatalError, match=r"Worker 7 runs VirtualFlow 0\.2\.0 .* suspend"):
        why_not_nccl({3: hello("a"), 7: Hello.model_construct(numerics={"GPU": "A100"})})
