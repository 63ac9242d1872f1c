import contextlib
import io
import os
import subprocess
import sys
import tarfile

import pytest

from testbed.local_job import wait_for
from testbed.numpy_training.script import files_in
from testbed.ports import own_address
from virtualflow import bundle, keeper
from virtualflow_api.messages import KEPT_RESULTS, KEY_VARIABLE


def test_a_keeper_takes_files_only_from_its_own_job(tmp_path):
    address, files = own_address(), {"a/b é.txt": b"text", "large": os.urandom(3 << 20), "empty": b""}
    for name, data in files.items():
        (tmp_path / "output" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "output" / name).write_bytes(data)
    (kept := tmp_path / "kept").mkdir()

    def sends():
        with contextlib.suppress(ConnectionRefusedError):
            keeper.send(address, "key", {"output": tmp_path / "output"}, {"checkpoints/last": io.BytesIO(b"state")})
            return True

    command = [sys.executable, "-m", "virtualflow.keeper", kept, address]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: "key"}) as process:
        try:
            wait_for(sends, "the keeper")
            with pytest.raises(OSError, match="CERTIFICATE"):
                keeper.send(address, "another job's", {}, {"checkpoints/last": io.BytesIO(b"other")})
        finally:
            process.kill()
    expected = {f"output/{name}": data for name, data in files.items()} | {"checkpoints/last": b"state"}
    assert files_in(kept / KEPT_RESULTS) == expected


def test_a_bundle_that_is_cut_off_anywhere_is_refused(tmp_path):
    bundle.pack(file := io.BytesIO(), {}, {"one": io.BytesIO(bytes(600)), "two": io.BytesIO(b"2")})
    for size in range(0, 6 * 512, 256):
        with pytest.raises(OSError, match="cut off"):
            bundle.unpack(io.BytesIO(file.getvalue()[:size]), tmp_path)


@pytest.mark.parametrize(("name", "kind"), [("../out", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)])
def test_a_bundle_writes_nothing_outside_its_folder(tmp_path, name, kind):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (entry := tarfile.TarInfo(name)).type = kind
        archive.addfile(entry)
    with pytest.raises(OSError, match="no plain file"):
        bundle.unpack(io.BytesIO(file.getvalue()), tmp_path / "inner")
    assert not list(tmp_path.iterdir())
