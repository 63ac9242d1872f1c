import signal

from virtualflow_cli.local.locks import WAKE_SIGNAL, FolderLocks


def test_only_a_folders_present_runner_is_woken(tmp_path):
    locks, heard = FolderLocks(tmp_path), []
    (tmp_path / ".run.lock").write_text("4194305000")  # An earlier runner's id, which is longer.
    before = signal.signal(WAKE_SIGNAL, lambda *_: heard.append("woken"))
    try:
        locks.wake_runner()
        with locks.running():
            locks.wake_runner()
        locks.wake_runner()
    finally:
        signal.signal(WAKE_SIGNAL, before)
    assert heard == ["woken"]
