import pytest

from virtualflow.core.checkpoint import step_records
from virtualflow.core.checkpoint.step_records import StepFiles
from virtualflow.core.errors import FatalError
from virtualflow.core.storage.folder import Folder
from virtualflow.core.task import StepRecord


def records(numbers, result=7):
    return [StepRecord(step, 0.5, 2.0, 3, result, [1, 2]) for step in numbers]


@pytest.fixture
def files(tmp_path):
    return StepFiles(Folder(str(tmp_path)))


def test_chiefs_accounts_are_joined_and_the_later_one_voids_what_follows_where_they_part(files, tmp_path):
    files.write(0, 2, records(range(1, 6)), [])
    files.write(0, 3, records(range(4, 20)), [])
    assert list(files.read(0).records.values()) == records(range(1, 20))
    files.write(0, 10, records([8]) + records([9, 10], result=8), [])
    (tmp_path / "steps/block-000000000-worker-11.vfsteps").write_bytes(b"torn")
    assert list(files.read(0).records.values()) == records(range(1, 9)) + records([9, 10], result=8)


def test_the_record_is_bounded_and_keeps_its_first_and_its_newest_blocks(files):
    for number in range(150):
        files.write(number, 0, records([number * step_records.BLOCK_STEPS + 1]), [])
        files.prune()
    numbers = files.numbers()
    assert len(numbers) == 64 and numbers[0] == 0 and numbers[-32:] == list(range(118, 150))


def test_a_later_format_is_refused(files, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(step_records, "FORMAT", 2)
        files.write(0, 0, records([1]), [])
    with pytest.raises(FatalError, match="later release"):
        files.read(0)
