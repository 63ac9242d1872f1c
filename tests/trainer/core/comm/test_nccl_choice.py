import pytest

from virtualflow.core.comm.nccl_choice import keeps_failing, obstacle


def credentials(uuid, version="2.23.4"):
    return {"uuid": uuid, "version": version}


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (credentials("b"), None),
        (credentials("a"), "workers 3 and 7 share a GPU"),
        (credentials("b", "2.27.0"), "the workers have NCCL 2.23.4 and 2.27.0"),
        (None, "worker 7 has no GPU"),
    ],
)
def test_a_group_uses_nccl_only_if_it_works_between_all_members(other, reason):
    assert obstacle({3: credentials("a"), 7: other}) == reason


@pytest.mark.parametrize(
    ("failures", "gives_up"),
    [([[0, 1]], False), ([[0, 1], [0, 1]], True), ([[0, 1], [0, 1, 4]], True), ([[0, 1, 2, 3], [0, 1, 2]], False)],
)
def test_nccl_is_given_up_after_two_failures_that_no_lost_worker_explains(failures, gives_up):
    assert keeps_failing(failures, [0, 1, 4]) == gives_up
