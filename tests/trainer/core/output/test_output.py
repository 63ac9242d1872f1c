import errno
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.numpy_training.script import files_in
from tests.trainer.core.checkpoint.test_store import checkpoint, location, output_of, store  # noqa: F401
from tests.trainer.core.storage.test_retry import retry  # noqa: F401
from virtualflow.core.checkpoint.store import read_newest
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.output import job_output
from virtualflow.core.output.output_copy import OutputCopy
from virtualflow.core.output.rewinding import note_dispute
from virtualflow.core.output.uploads import INDEX, SPARES
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.storage.folder import Folder
from virtualflow_api.audit import Rollback

# ruff: noqa: F811

NAMES = st.sampled_from(["a", "b", "a/inner", "deep/er/file", "\udcff"])
CHANGES = st.tuples(st.sampled_from(["write", "append", "remove"]), NAMES, st.binary(max_size=3))


def change(folder, how, name, data):
    path = folder / name
    if path.parent.is_file():
        path.parent.unlink()
    if path.is_dir():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if how == "append" else "wb") as file:
        file.write(data)
    if how == "remove":
        path.unlink()


def stored_files(folder):
    return {name: folder.open(name).read() for name in folder.files()}


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(CHANGES, max_size=4)), max_size=8))
def test_copies_that_take_turns_as_the_author_end_like_one_folder(tmp_path_factory, turns):
    one, *folders = (tmp_path_factory.mktemp("copy") for _ in range(4))
    copies = [OutputCopy(lambda folder=folder: folder, lambda: 1) for folder in folders]
    sharing, last = [OutputSharing(copy, may_be_shared=True) for copy in copies], 0
    for author, changes in [*turns, (0, []), (1, []), (2, [])]:
        sharing[author].fetch(lambda question, last=last: sharing[last].answer(question).to_tree())
        copies[author].set_author(True)
        for each in changes:
            change(one, *each)
            change(copies[author].path, *each)
        copies[last := author].set_author(False)
    assert [files_in(folder) for folder in folders] == [files_in(one)] * 3


def test_an_upload_removes_what_the_script_has_and_mends_what_a_former_chief_overwrote(location):
    first = output_of(ours := store(location))
    for name in ("kept", "removed", "folder/latest"):
        change(first.open(), "write", name, b"old")
    assert first.upload()
    second = output_of(store(location, worker=1))
    change(second.open(), "remove", "removed", b"")
    change(second.open(), "write", "folder/latest", b"new")
    assert second.upload()
    if not ours.folder.local:
        with (ours.folder / "output").create("folder/latest") as file:
            file.write(b"old")

    assert second.finish()
    assert stored_files(ours.folder / "output") == {"kept": b"old", "folder/latest": b"new"}


@pytest.mark.slow
def test_a_file_that_cannot_be_uploaded_comes_back_with_the_checkpoint(s3_uri, monkeypatch):
    output, create = output_of(ours := store(s3_uri)), Folder.create
    change(output.open(), "write", "refused", b"precious")
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "create", lambda folder, name: 1 / 0 if name == "refused" else create(folder, name))
        assert CheckpointWriter(ours, Clock(), Reporter(0, Clock()), Journal(), output).write_now(checkpoint(1))
    assert not (ours.folder / "output").files()

    (later := output_of(store(s3_uri, worker=1))).resume(read_newest(ours.folder / "checkpoints", print))
    assert later.finish() and stored_files(ours.folder / "output") == {"refused": b"precious"}


@pytest.mark.parametrize("late_index", [False, True])
@pytest.mark.parametrize("room, spares", [(100, 0), (1, 2)])
def test_files_that_a_worker_one_step_behind_uploads_late_are_mended_by_the_checkpoint(
    s3_uri, late_index, room, spares, monkeypatch
):
    monkeypatch.setattr(job_output, "KEPT_BYTES", room)
    output, old = output_of(ours := store(s3_uri)), {"log": b"1", "latest": b"zzz", "removed": b"old"}
    for name, data in old.items():
        change(output.open(), "write", name, data)
    assert output.upload()
    index = ours.folder.open(INDEX).read()
    for each in [("append", "log", b"2"), ("write", "latest", b"new"), ("remove", "removed", b"")]:
        change(output.open(), *each)
    assert CheckpointWriter(ours, Clock(), Reporter(0, Clock()), Journal(), output).write_now(checkpoint(1))
    late = {f"output/{name}": data for name, data in old.items()} | ({INDEX: index} if late_index else {})
    for name, data in late.items():
        with ours.folder.create(name) as file:
            file.write(data)
    assert stored_files(ours.folder / "output") == old and len((ours.folder / SPARES).files()) == spares

    (later := output_of(store(s3_uri, worker=1))).resume(read_newest(ours.folder / "checkpoints", print))
    assert later.finish() and stored_files(ours.folder / "output") == {"log": b"12", "latest": b"new"}
    assert not later.store_for_checkpoint(is_leaving=False) and not (ours.folder / SPARES).files()


def test_a_rollback_on_a_full_disk_waits_for_room(tmp_path, retry, monkeypatch):
    output = output_of(ours := store(str(tmp_path)), is_audited=True)
    change(output.open(), "write", "log", b"right")
    assert CheckpointWriter(ours, Clock(), Reporter(0, Clock()), Journal(), output).write_now(checkpoint(1))
    change(output.open(), "append", "log", b"wrong")
    new = output_of(store(str(tmp_path), worker=1, rollbacks=[Rollback(position=[0, 0, 1], first_worker=1)]))
    create = Folder.create

    def create_once_there_is_room(folder, name):
        if retry.clock.now() < 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(folder, name)

    monkeypatch.setattr(Folder, "create", create_once_there_is_room)
    assert files_in(retry(new.open)) == {"log": b"right"} and retry.clock.sleeps == [1, 2]


def test_a_rollback_sets_the_files_back_once_and_keeps_what_it_takes_out(location):
    output, right = output_of(ours := store(location), is_audited=True), dict.fromkeys(["log", "best", "old"], b"right")
    for name, data in right.items():
        change(output.open(), "write", name, data)
    assert CheckpointWriter(ours, Clock(), Reporter(0, Clock()), Journal(), output).write_now(checkpoint(1))
    for how, name in [("append", "log"), ("write", "best"), ("remove", "old"), ("write", "later/model")]:
        change(output.open(), how, name, b"wrong")
    assert output.upload()

    note_dispute(ours)
    assert files_in(output_of(store(location, "2")).open()) == right  # As if the job had failed here.
    rollbacks = [Rollback(position=[0, 0, 1], first_worker=1)]
    new = output_of(store(location, worker=1, rollbacks=rollbacks))
    assert files_in(new.open()) == right
    void = stored_files(ours.folder / "void" / "rollback-1")
    assert void == {"log": b"rightwrong", "best": b"wrong", "later/model": b"wrong"}
    change(new.open(), "append", "log", b" again")
    assert new.upload()
    assert files_in(output_of(store(location, worker=2, rollbacks=rollbacks)).open())["log"] == b"right again"
