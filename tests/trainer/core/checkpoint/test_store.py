import gc
import io
import json
import os
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from tests.harness.sampling import quick_cases
from virtualflow.core import codec
from virtualflow.core.call import Call
from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.resumption import make_checkpoint
from virtualflow.core.checkpoint.store import Store, checkpoint_names, damage_of, name_of, read_newest
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.errors import FatalError
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.output_folders import private_output
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.output.output_copy import OutputCopy
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.storage.folder import Folder
from virtualflow_api.messages import Progress, Storage


@pytest.fixture(params=quick_cases(["volume", "s3", "gcs", "azure"], 0, 2))
def location(request, tmp_path):
    return str(tmp_path) if request.param == "volume" else request.getfixturevalue(f"{request.param}_uri")


def store(location, job="1", worker=0, **settings):
    return Store(Storage(folder=f"{location}/{job}", earlier=location, **settings), worker)


def output_of(store, is_audited=False, reporter=None):
    """Returns the output folder as a chief has it."""

    def make_folder():
        (path := store.folder.local / "output" if store.folder.local else private_output()).mkdir(0o755, True, True)
        return path

    (copy := OutputCopy(make_folder, lambda: 1, is_shared=bool(store.folder.local))).set_author(True)
    return JobOutput(store, copy, Journal(), reporter or Reporter(0, Clock()), is_audited)


def checkpoint(iteration, size=10):
    parts = {"weights": np.full(size, iteration, "float32")}
    return {"call": 0, "tick": iteration, "step": iteration, "parts": parts, "journal": {"records": []}}


def iterations(store):
    return [int(name.split("-")[3]) for name in checkpoint_names(store.folder / "checkpoints")]


def newest(store, warn=pytest.fail):
    return read_newest(store.origin() / "checkpoints", warn)["tick"]


def test_the_newest_are_kept_and_a_woken_ex_chief_harms_none_of_them(location):
    chief = store(location, worker=1, keep=2)
    for iteration in (10, 20, 30):
        chief.write(checkpoint(iteration))
    assert iterations(chief) == [30, 20]

    store(location, worker=0, keep=2).write(checkpoint(15))
    assert iterations(chief) == [30, 20, 15]
    assert newest(chief) == 30


def test_a_call_under_way_is_stored_under_the_released_keys():
    task = SimpleNamespace(fingerprint={}, parts={})
    (call := Call(0, task, 0, {}, Progress())).iteration = 7
    saved = make_checkpoint(Journal(), call)
    assert name_of(saved, 1) == "call-000000-tick-000000000007-worker-1.vfckpt"
    assert " ".join(sorted(saved)) == "bookmark call fingerprint generation journal non_finite_step parts step tick"


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
def test_weights_that_are_not_finite_show_in_the_name_however_a_back_end_nests_them(value):
    model = {"layer": {"kernel": np.float32([0, value]), "words": np.array(["a"]), "name": "dense"}}
    saved = checkpoint(1) | {"non_finite_step": 1, "parts": {"model": model, "metrics": np.float32([np.nan])}}
    assert ("-after-nan" in name_of(saved, 0)) == (value != 1)


def test_a_write_that_breaks_off_leaves_nothing(location):
    folder = store(location).folder
    with pytest.raises(ZeroDivisionError), folder.create("half") as file:
        file.write(b"half")
        raise ZeroDivisionError
    del file
    gc.collect()

    assert folder.names() == []


def test_a_later_job_resumes_with_the_earlier_ones_files_and_leaves_them_alone(location):
    first, second = store(location, "1", keep=2), store(location, "2", keep=2)
    output = output_of(first)
    (output.open() / "logs").mkdir()
    (output.open() / "logs/train.csv").write_text("epoch 1\n")
    output.upload()
    first.write(checkpoint(10))

    assert store(location, "2", resume="Never").origin() is None
    assert newest(second) == 10
    output = output_of(second)
    with (output.open() / "logs/train.csv").open("a") as file:
        file.write("epoch 2\n")
    output.upload()
    for iteration in (20, 30, 40):
        second.write(checkpoint(iteration))

    assert (iterations(first), iterations(second)) == ([10], [40, 30])
    assert first.folder.open("output/logs/train.csv").read() == b"epoch 1\n"
    assert second.folder.open("output/logs/train.csv").read() == b"epoch 1\nepoch 2\n"
    assert newest(store(location, "2", resume="Never")) == 40


def test_a_checkpoint_of_several_parts_comes_back_whole(location):
    ours, weights = store(location), np.arange(15_000_000, dtype="int32")
    ours.write(checkpoint(1) | {"parts": {"weights": weights}})
    assert np.array_equal(read_newest(ours.origin() / "checkpoints", pytest.fail)["parts"]["weights"], weights)


def test_stray_files_neither_stop_a_resume_nor_are_pruned(location):
    first, second = (store(location, f"2030010{day}T000000Z-1234abcd", keep=2) for day in (1, 2))
    store(location, "backup").write(checkpoint(5))
    first.write(checkpoint(10))
    copy = f"{checkpoint_names(first.folder / 'checkpoints')[0]}.bak"
    strays = [(Folder(location), "README"), (first.folder, ".DS_Store"), (first.folder / "checkpoints", copy)]
    for folder, name in strays:
        with folder.create(name) as file:
            file.write(b"stray")
    if local := first.folder.local:
        (local / "output").mkdir()
        for parent in (local.parent, local / "checkpoints", local / "output"):
            (parent / "latest").symlink_to("nowhere")
        (local.parent / "loop").symlink_to("loop")
    for iteration in (20, 30):
        first.write(checkpoint(iteration))

    assert newest(second) == 30 and not list(output_of(second).open().iterdir())
    assert all(name in folder.names() for folder, name in strays)


def test_what_a_killed_writer_left_gives_way_on_a_full_volume(small_disk):
    ours = store(str(small_disk), worker=1)
    ours.write(checkpoint(10))
    left = small_disk / "1/checkpoints/call-000000-tick-000000000099-worker-0.vfckpt.partial-0123abcd"
    with pytest.raises(OSError, match="No space"):
        left.write_bytes(bytes(3 << 20))
    ours.write(checkpoint(20, size=100_000))
    assert iterations(ours) == [20, 10] and not left.exists()


def test_damage_falls_back_with_a_warning_and_stops_the_job_when_nothing_is_left(tmp_path):
    ours, warnings = store(str(tmp_path)), []
    ours.write(checkpoint(10))
    ours.write(checkpoint(20))
    older, newer = sorted((tmp_path / "1/checkpoints").iterdir())

    newer.write_bytes(newer.read_bytes()[:-30])
    assert newest(ours, warnings.append) == 10
    assert newer.name in warnings[0]

    older.write_bytes(b"")
    with pytest.raises(FatalError, match=r"Every checkpoint .* is damaged"):
        newest(ours)


def test_no_flipped_bit_gives_other_values():
    file = io.BytesIO()
    format.write(file, checkpoint(3))
    noticed = 0
    for index in range(len(file.getvalue())):
        data = bytearray(file.getvalue())
        data[index] ^= 1
        try:
            assert repr(format.read(bytes(data))) == repr(checkpoint(3))
        except format.Corrupt:
            noticed += 1
    assert noticed > 200


def test_a_later_format_is_named_and_not_taken_for_damage():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(format.MANIFEST, json.dumps({"format": format.FORMAT + 1}))

    with pytest.raises(FatalError, match=rf"format {format.FORMAT + 1}.*Upgrade"):
        format.read(file.getvalue())


def test_the_trial_write_names_the_place(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(FatalError, match=f"cannot be kept in {tmp_path}/file/1/checkpoints"):
        store(str(tmp_path / "file")).try_writing()


def test_a_full_disk_costs_a_warning_and_no_older_checkpoint(small_disk):
    ours, reporter = store(str(small_disk), keep=2), Reporter(0, Clock())
    writer = CheckpointWriter(ours, Clock(), reporter, Journal(), output_of(ours))
    assert writer.write_now(checkpoint(10)) and writer.write_now(checkpoint(20))

    assert not writer.write_now(checkpoint(30, size=1 << 20))
    [warning] = reporter.report().warnings
    assert warning.reason == "CheckpointFailed" and "No space left" in warning.message
    assert len(list((small_disk / "1/checkpoints").iterdir())) == 2 and newest(ours) == 20

    assert writer.write_now(checkpoint(40))
    assert (reporter.report().warnings, reporter.report().checkpoint_step) == ([], 40)


def test_a_checkpoint_that_is_pruned_between_listing_and_reading_gives_way_to_a_newer_one(location, monkeypatch):
    chief = store(location, keep=2)
    chief.write(checkpoint(1))
    folder = chief.folder / "checkpoints"

    def open_late(name):
        monkeypatch.undo()
        for iteration in (2, 3):
            chief.write(checkpoint(iteration))
        return folder.open(name)

    monkeypatch.setattr(folder, "open", open_late)
    assert read_newest(folder, pytest.fail)["tick"] == 3


def with_frozen(iteration, *values):
    arrays = [np.full(5, value, "float32") for value in values]
    return checkpoint(iteration) | {"parts": [codec.Frozen(codec.checksum(each), (5,), each.copy) for each in arrays]}


def frozen_values(store):
    return [np.asarray(each)[0] for each in read_newest(store.folder / "checkpoints", pytest.fail)["parts"]]


def test_frozen_weights_are_stored_once_and_stay_while_any_checkpoint_names_them(location):
    first, second = store(location, worker=0, keep=2), store(location, worker=1, keep=2)
    stored = (first.folder / "checkpoints" / "frozen").names
    for iteration in range(1, 6):  # As with a target network, which is frozen anew in every fit.
        first.write(with_frozen(iteration, 0, iteration))
    assert len(stored()) == 3 and frozen_values(first) == [0, 5]

    second.write(with_frozen(10, 0, 4))
    first.write(with_frozen(6, 7))
    assert frozen_values(second) == [0, 4]


def test_a_missing_frozen_file_is_named_and_the_next_checkpoint_brings_it_back(tmp_path):
    chief = store(str(tmp_path))
    chief.write(with_frozen(1, 3))
    [path] = tmp_path.rglob("*.vfarray")
    path.unlink()
    with pytest.raises(FatalError, match=f"frozen weights in .*{path.name} are missing.*Copy the folder frozen/"):
        newest(chief)
    chief.write(with_frozen(2, 3))
    assert frozen_values(chief) == [3]


def flip_a_byte(folder, name):
    with folder.open(name) as file:
        data = bytearray(file.read())
    data[data.index(b"buffers/0") + 40] ^= 0xFF
    return data


def test_a_damaged_frozen_file_is_written_again_by_the_next_checkpoint(location):
    chief = store(location)
    chief.write(with_frozen(1, 3))
    [name] = (frozen := chief.folder / "checkpoints" / "frozen").names()
    damaged = flip_a_byte(frozen, name)
    with frozen.create(name) as file:
        file.write(damaged)
    with pytest.raises(FatalError, match="damaged"):
        newest(chief)
    chief.write(with_frozen(2, 3))
    assert frozen_values(chief) == [3]


@pytest.mark.parametrize("pattern", ["*.vfarray", "*.vfckpt"])
def test_the_last_checkpoint_is_read_back_and_mended_even_if_the_damage_left_no_trace(tmp_path, pattern):
    chief, last = store(str(tmp_path)), with_frozen(1, 3) | {"more": np.ones(9)}
    writer = CheckpointWriter(chief, Clock(), Reporter(0, Clock()), Journal(), output_of(chief))
    assert writer.write_now(last)
    [path] = tmp_path.rglob(pattern)
    before = path.stat()
    path.write_bytes(flip_a_byte(Folder(str(path.parent)), path.name))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    [name] = checkpoint_names(folder := chief.folder / "checkpoints")
    assert damage_of(folder, name)

    assert writer.write_last(last)
    assert frozen_values(chief) == [3]


@pytest.mark.parametrize("trick", ["compressed", "one buffer again and again"])
def test_a_file_that_would_unpack_to_far_more_than_its_size_is_refused_unread(trick):
    file, uses = io.BytesIO(), 1 if trick == "compressed" else 200
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if uses == 1 else zipfile.ZIP_STORED) as archive:
        archive.writestr("buffers/0", bytes((100 << 20) // uses))
        archive.writestr(format.MANIFEST, json.dumps({"format": 5, "buffers": 1, "tree": [{"bytes": 0}] * uses}))
    tracemalloc.start()
    try:
        with pytest.raises(format.Corrupt, match="is compressed" if uses == 1 else "twice"):
            format.read(file.getvalue())
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
