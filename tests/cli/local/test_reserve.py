import pytest

from virtualflow_cli.local.reserve import Reserve


@pytest.fixture
def reserve(tmp_path):
    (tmp_path / "file").write_text("first")
    reserve = Reserve(tmp_path / "file")
    reserve.allocate(1000)
    return reserve


def test_it_holds_the_newest_text_in_place_until_the_file_is_replaced(reserve, tmp_path):
    assert (reserve.read(), reserve.is_in_use()) == (b"first", False)
    for text in ("a longer\nsecond", "third"):
        reserve.write(text)
        assert (reserve.read(), reserve.is_in_use()) == (text.encode(), True)
    assert (reserve.path.stat().st_size, reserve.path.stat().st_mode & 0o077) == (1000, 0)

    (tmp_path / "file").write_text("fourth")  # As a release that knows no reserve would.
    assert (reserve.read(), reserve.is_in_use()) == (b"fourth", False)


@pytest.mark.parametrize(("old", "new"), [(b"second", b"secant"), (b'"format": 1', b'"format": 2'), (b"}", b"")])
def test_one_that_is_torn_or_of_a_later_format_is_passed_over(reserve, old, new):
    reserve.write("second")
    reserve.path.write_bytes(reserve.path.read_bytes().replace(old, new))

    assert reserve.read() == b"first"
