"""A checkpoint leaves the records of older calls to the archive, so that it does not grow with their number."""

import numpy as np
import pytest

from tests.trainer.core.checkpoint.test_store import output_of, store
from tests.trainer.core.protocol.builders import record
from virtualflow.core.checkpoint import weights
from virtualflow.core.checkpoint.archive import LARGE_BYTES
from virtualflow.core.checkpoint.journal_files import CALLS_PER_FILE, whole_journal
from virtualflow.core.checkpoint.resumption import make_checkpoint
from virtualflow.core.checkpoint.store import checkpoint_names, read_newest
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.errors import FatalError
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.protocol.journal import Journal, JournalPage


class Chief:
    def __init__(self, folder, worker=0):
        self.journal, self.store, self.archive = Journal(), store(str(folder), worker=worker), folder / "1/calls"
        self.writer = CheckpointWriter(self.store, Clock(), Reporter(0, Clock()), self.journal, output_of(self.store))

    def finish(self, records):
        for each in records:
            self.journal.note(performed=[len(self.journal.records)])
            self.journal.append(each)
        assert self.writer.write_now(make_checkpoint(self.journal)), self.writer.failure

    def newest(self):
        return read_newest(self.store.folder / "checkpoints", pytest.fail)

    def resumed(self):
        return JournalPage.model_validate(whole_journal(self.newest()["journal"], self.store.archive)).records

    def size(self):
        folder = self.store.folder / "checkpoints"
        return (folder.local / checkpoint_names(folder)[0]).stat().st_size

    def files(self):
        return {path.name: path.stat().st_ino for path in self.archive.iterdir()}


def fits(count, model=0, chief=None):
    return [record(model, chief, result=np.full(1000, call).tobytes(), step=call) for call in range(count)]


def test_a_checkpoint_after_many_calls_is_as_small_as_after_few_and_no_record_is_written_twice(tmp_path):
    chief = Chief(tmp_path)
    chief.finish(fits(2 * CALLS_PER_FILE))
    size, files = chief.size(), chief.files()

    chief.finish(fits(10 * CALLS_PER_FILE))

    assert chief.size() < 1.01 * size and files.items() < chief.files().items()
    assert chief.resumed() == chief.journal.records and len(chief.resumed()) == 12 * CALLS_PER_FILE


def test_an_old_calls_state_stays_until_its_model_is_trained_again_and_is_the_one_to_export(tmp_path):
    chief = Chief(tmp_path)
    chief.finish([record(0, None, step=7), *fits(2 * CALLS_PER_FILE, model=None)])
    assert chief.resumed()[0].parts == weights.last_trained(chief.newest()) == {"model": 7}

    chief.finish([record(0, None, step=9)])
    assert [each.parts for each in chief.resumed() if each.has_parts] == [{"model": 9}]


def test_large_results_and_even_small_models_that_are_done_with_leave_the_checkpoint(tmp_path):
    chief, large = Chief(tmp_path), bytes(2 * LARGE_BYTES)
    chief.journal.note(released=[0])
    chief.finish([record(0, None, result=large, step=7), *fits(2 * CALLS_PER_FILE, model=1)])

    first = chief.resumed()[0]
    assert (first.result, first.parts) == (None, None) and first == chief.journal.records[0]
    stored = {field: chief.store.archive.get(name) for field, name in first.archived.items()}
    assert stored == {"result": large, "parts": {"model": 7}}


def test_a_new_chief_finds_the_files_of_the_one_before(tmp_path):
    first, second = Chief(tmp_path), Chief(tmp_path, worker=1)
    first.finish(fits(2 * CALLS_PER_FILE + 1, chief=0))
    files = first.files()

    second.finish(fits(2 * CALLS_PER_FILE + 2))

    assert second.files() == files and second.resumed() == second.journal.records


def test_a_damaged_file_is_named_and_the_jobs_last_checkpoint_writes_it_again(tmp_path):
    chief = Chief(tmp_path)
    chief.finish(fits(CALLS_PER_FILE + 1))
    [path] = chief.archive.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FatalError, match=f"{path.name}.* is missing or damaged"):
        chief.resumed()

    assert chief.writer.write_last(make_checkpoint(chief.journal))

    assert chief.resumed() == chief.journal.records


@pytest.mark.parametrize("harm", ["damaged", "missing"])
@pytest.mark.parametrize("is_chief_new", [False, True])
def test_the_next_checkpoint_mends_a_file_also_for_the_checkpoints_before_it(tmp_path, harm, is_chief_new):
    chief = Chief(tmp_path)
    chief.finish(fits(CALLS_PER_FILE + 1))
    [path], older = chief.archive.iterdir(), chief.newest()
    path.unlink() if harm == "missing" else path.write_bytes(path.read_bytes()[:100])

    if is_chief_new:
        (chief := Chief(tmp_path, worker=1)).finish(fits(CALLS_PER_FILE + 2))
    else:
        chief.finish(fits(1))

    assert chief.resumed() == chief.journal.records
    assert len(whole_journal(older["journal"], chief.store.archive)["records"]) == CALLS_PER_FILE + 1
