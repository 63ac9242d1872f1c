import gzip

import fsspec
import pytest
import tensorflow as tf

import virtualflow as vf
from virtualflow.core.errors import FatalError

RECORDS = [b"first", b"", bytes(range(256)) * 500]


def written(path, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in RECORDS:
            writer.write(record)
    return path


def test_plain_compressed_joined_and_empty_files_give_their_records(tmp_path):
    for name, compression in enumerate(["", "GZIP", "ZLIB"]):
        written(tmp_path / str(name), compression)
    (tmp_path / "joined").write_bytes(2 * (tmp_path / "1").read_bytes())
    (tmp_path / "empty").touch()
    assert list(vf.TFRecords(tmp_path / "*")) == 5 * RECORDS
    with pytest.raises(FatalError, match="No TFRecord file matches"):
        vf.TFRecords(tmp_path / "*.missing")


@pytest.mark.slow
def test_files_on_s3_give_their_records(tmp_path, s3_uri):
    for compression in ("", "GZIP"):
        with fsspec.open(f"{s3_uri}/data/part{compression}", "wb") as file:
            file.write(written(tmp_path / "file", compression).read_bytes())
    assert list(vf.TFRecords(f"{s3_uri}/data/part*")) == 2 * RECORDS


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: flipped(data, 100), r"offset 37 of \S+file does not match its checksum"),
        (lambda data: flipped(data, 21), r"offset 21 of \S+file has a length that does not match"),
        (lambda data: flipped(data, 0), r"offset 0 of \S+file is not a TFRecord"),
        (lambda data: data[:-1], r"offset 37 of \S+file is cut short"),
        (lambda data: gzip.compress(flipped(data, 100)), r"offset 37 of \S+file, unpacked, does not match"),
        (lambda data: gzip.compress(data)[:-20], r"\S+file, unpacked, .* cut short"),
    ],
)
def test_damage_is_named_with_its_file_and_offset(damage, message, tmp_path):
    path = written(tmp_path / "file")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FatalError, match=message):
        list(vf.TFRecords([path]))
