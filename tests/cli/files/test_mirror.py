"""A mirror of a folder that it reaches as it would one in a pod: through a stream."""

import io
import os
from types import SimpleNamespace

import pytest

from testbed.numpy_training.script import files_in
from virtualflow_cli.files.mirror import Mirror
from virtualflow_cli.files.source import Contents
from virtualflow_cli.files.wire import RemoteSource, serve


@pytest.fixture
def pod(tmp_path):
    """`sent` counts the bytes of its answers, and each answer is cut off after `limit` bytes."""
    pod, answers = SimpleNamespace(folder=tmp_path / "theirs", sent=0, limit=None), io.BytesIO()

    def send(request):
        answers.seek(0)
        answers.truncate()
        serve(io.BytesIO(request), answers)
        pod.sent += answers.tell()
        answers.truncate(pod.limit)
        answers.seek(0)

    def write(name, data, mode="wb"):
        (pod.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (pod.folder / name).open(mode) as file:
            file.write(data)

    pod.source, pod.write = RemoteSource(str(pod.folder), send, answers), write
    return pod


def test_only_what_has_changed_is_sent_and_a_file_that_grows_stays_the_same_file(pod, tmp_path):
    for name, data in {"events/a b\n": os.urandom(3 << 20), "model": os.urandom(50_000), "empty": b""}.items():
        pod.write(name, data)
    (mirror := Mirror(tmp_path / "ours")).update(pod.source)
    with (mirror.folder / "events/a b\n").open("rb") as events, (mirror.folder / "empty").open("rb") as empty:
        events.read()
        pod.write("events/a b\n", b"more", "ab")
        pod.write("empty", b"first")
        pod.sent = 0
        mirror.update(pod.source)
        assert (events.read(), empty.read()) == (b"more", b"first")

    pod.write("empty", b"other")
    (again := Mirror(mirror.folder)).update(pod.source)
    assert files_in(mirror.folder) == files_in(pod.folder) and pod.sent < 1000
    assert again.summary == f"Wrote 1 file(s) to {mirror.folder}, and 2 were unchanged"


def test_it_removes_only_what_it_has_copied_and_nobody_has_changed(pod, tmp_path):
    (ours := tmp_path / "ours").mkdir()
    for name in ("old/state", "edited", "same", "stays"):
        pod.write(name, b"job")
    (ours / "notes").write_bytes(b"mine")
    (ours / "same").write_bytes(b"job")
    (mirror := Mirror(ours)).update(pod.source)
    (ours / "edited").write_bytes(b"mine")
    for name in ("old/state", "edited", "same"):
        (pod.folder / name).unlink()
    mirror.update(pod.source)
    (pod.folder / "stays").unlink()  # To have no file at all is what lost storage looks like.
    mirror.update(pod.source)

    assert files_in(ours) == {"edited": b"mine", "notes": b"mine", "same": b"job", "stays": b"job"}
    assert not (ours / "old").exists()


@pytest.mark.parametrize("limit", [5, 100, (1 << 20) + 25, (2 << 20) + 33])
def test_a_copy_that_is_cut_off_is_an_error_and_leaves_the_old_file(pod, tmp_path, limit):
    pod.write("model", b"old")
    (mirror := Mirror(tmp_path / "ours")).update(pod.source)
    pod.write("model", new := bytes(2 << 20))
    pod.limit = limit
    with pytest.raises(EOFError):
        mirror.update(pod.source)
    assert files_in(mirror.folder) == {"model": b"old"}

    pod.limit = None
    mirror.update(pod.source)
    assert files_in(mirror.folder) == {"model": new}


def test_a_source_cannot_write_outside_the_folder(tmp_path):
    stamps = {"../listed": "1", "/listed": "1", "plain": "1"}
    source = SimpleNamespace(stamps=lambda: stamps, read=lambda wanted: [Contents("../listed", False, [b"x"])])
    with pytest.raises(OSError, match="not asked for"):
        Mirror(tmp_path / "ours").update(source)
    assert not files_in(tmp_path)


def test_a_terminal_gets_a_progress_bar(pod, tmp_path, monkeypatch):
    pod.write("model", bytes(2 << 20))
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    Mirror(tmp_path / "ours").update(pod.source)
    assert all(text in terminal.getvalue() for text in ("Copying 1 file(s), 2.1 MB", " 50%", "100%"))
