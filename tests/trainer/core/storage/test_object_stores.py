import json
import os
import subprocess
import sys

import fsspec
import pytest

from tests.harness.sampling import quick_cases
from tests.trainer.core.checkpoint.test_store import checkpoint, store
from virtualflow.core.storage.folder import Folder
from virtualflow.core.storage.outages import may_pass

WRITE = """
import os, sys
from virtualflow.core.storage.folder import Folder
with Folder(sys.argv[1]).create(sys.argv[2]) as file:
    for size in (53, 1, 57, 2):
        file.write(bytes(size << 17))
    if sys.argv[3:]:
        os._exit(9)
"""


def write(environment, *words):
    """Writes a file in the smallest parts that S3 allows, from a process of its own."""
    environment = environment | {"FSSPEC_S3": json.dumps({"default_block_size": 5 << 20})}
    return subprocess.run([sys.executable, "-c", WRITE, *words], env=os.environ | environment, timeout=200).returncode


@pytest.mark.slow
def test_a_store_that_wants_equal_parts_and_no_checksum_header_takes_a_large_file(picky_s3, s3_uri):
    assert write(picky_s3.environment, s3_uri, "large") == 0
    [parts] = picky_s3.parts.values()
    *others, last = (size for _, size in sorted(parts.items()))
    assert len(others) > 1 and len(set(others)) == 1 and last <= others[0]
    assert fsspec.filesystem("s3").size(f"{s3_uri}/large") == 113 << 17


@pytest.mark.slow
def test_the_parts_of_a_killed_upload_go_with_the_next_checkpoint(s3_environment, s3_uri):
    ours = store(s3_uri, worker=1)
    name = "call-000000-tick-000000000010-worker-0.vfckpt"
    assert write(s3_environment, f"{ours.folder.url}/checkpoints", name, "die") == 9
    assert [file.name for file in ours.folder.unfinished()] == [name]
    ours.write(checkpoint(20))
    assert not list(ours.folder.unfinished())


@pytest.mark.parametrize("kind", quick_cases(["s3", "gcs", "azure"], 1))
def test_a_bucket_that_does_not_exist_is_no_outage(kind, request):
    uri = request.getfixturevalue(f"{kind}_uri").replace("training", "no_such" if kind == "s3" else "absent")
    with pytest.raises(Exception) as caught, Folder(uri).create("file") as file:
        file.write(b"x")
    assert not may_pass(caught.value), repr(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 100, 200])
def test_a_file_that_is_replaced_while_it_is_read_can_be_tried_again(s3_uri, size):
    folder = Folder(s3_uri)
    with folder.create("file") as file:
        file.write(b"a" * 100)
    with folder.open("file") as reader:
        with folder.create("file") as file:
            file.write(b"b" * size)
        reader.seek(50)
        with pytest.raises(OSError) as caught:
            reader.read()
    assert may_pass(caught.value), repr(caught.value)
