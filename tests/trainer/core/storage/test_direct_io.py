import errno
import fcntl
import io
import os

import numpy as np
import pytest

from virtualflow.core.checkpoint import format
from virtualflow.core.storage.direct_io import BLOCK_BYTES, DirectFile
from virtualflow.core.storage.folder import Folder

DATA = np.random.default_rng(0).bytes(2 * BLOCK_BYTES + 5)


def is_direct(file):
    return bool(fcntl.fcntl(file, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0))


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES, len(DATA)])
def test_a_file_holds_what_was_written_in_any_pieces(tmp_path, size):
    with Folder(str(tmp_path)).create("file") as file:
        for piece in (DATA[:size][:3], b"", DATA[3:size]):
            assert file.write(piece) == len(piece)

    assert (tmp_path / "file").read_bytes() == DATA[:size]


def test_writing_goes_on_after_a_flush(tmp_path):
    with Folder(str(tmp_path)).create("file") as file:
        file.write(DATA[:7])
        file.flush()
        file.write(DATA[7:])

    assert (tmp_path / "file").read_bytes() == DATA


def test_a_file_system_that_refuses_direct_writes_gets_plain_ones(tmp_path):
    refused = []

    class Refusing(io.FileIO):
        def write(self, data):
            if is_direct(self):
                refused.append(len(data))
                raise OSError(errno.EINVAL, "Invalid argument")
            return super().write(data[:100_001])

    with Refusing(tmp_path / "file", "w") as raw:
        file = DirectFile(raw)
        if not is_direct(raw):
            refused.append(BLOCK_BYTES)  # This one refuses even the flag.
        file.write(DATA)
        file.flush()

    assert refused == [BLOCK_BYTES]
    assert (tmp_path / "file").read_bytes() == DATA


def test_a_checkpoint_of_several_blocks_reads_back(tmp_path):
    tree = [np.frombuffer(DATA, np.uint8), np.zeros([0, 3]), np.float32(2), np.arange(BLOCK_BYTES // 3)]
    with Folder(str(tmp_path)).create("file") as file:
        format.write(file, tree)

    np.testing.assert_equal(format.read((tmp_path / "file").read_bytes()), tree)
