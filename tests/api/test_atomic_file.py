import pytest

from virtualflow_api.atomic_file import atomic_write, is_partial, write_private_text


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("name", ["file", "x" + "é" * 127], ids=["short", "the longest name"])
def test_a_reader_finds_the_old_file_until_the_new_one_is_whole(tmp_path, name, durable):
    (path := tmp_path / name).write_bytes(b"old")
    with atomic_write(path, durable=durable) as file:
        file.write(b"new")
        file.flush()
        [partial] = set(tmp_path.iterdir()) - {path}
        assert path.read_bytes() == b"old" and is_partial(partial.name) and not is_partial(name)
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_only_its_owner_can_read_a_private_file(tmp_path):
    write_private_text(path := tmp_path / "key", "sécret")
    assert (path.read_text("utf-8"), path.stat().st_mode & 0o077) == ("sécret", 0)
