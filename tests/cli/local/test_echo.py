import pytest

from virtualflow_cli.local.echo import ChiefEcho, OutputFilter
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.repeats import TRACEBACK, ShownLines


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_line_like_ours_gets_a_margin_however_the_output_is_cut(size):
    data = "é\t1\r\ndigest: a\n10%\r[virtualflow] b\nmy digest: c\ndigits\n\n\x07dig".encode()
    output = OutputFilter()

    shown = "".join(output.feed(data[start : start + size]) for start in range(0, len(data), size))

    assert shown == "é\t1\r\n    | digest: a\n10%\r    | [virtualflow] b\nmy digest: c\ndigits\n\n dig"


def test_escape_codes_are_dropped_and_hide_nothing():
    assert (
        OutputFilter().feed(b"\x1b[1;31mdigest: \x1b[0ma\x1b]0;title\x07\x9b\n") == "    | digest: a ]0;title \ufffd\n"
    )


@pytest.mark.parametrize(("data", "shown"), [(b"", ""), (b"a\n", "a\n"), (b"a", "a\n"), (b"dig", "dig\n")])
def test_the_last_line_is_ended(data, shown):
    output = OutputFilter()

    assert output.feed(data) + output.end_line() == shown


def test_a_traceback_is_echoed_whole_and_not_again_for_the_next_chief(tmp_path, capfd):
    echo, pieces = ChiefEcho(folder := JobFolder(tmp_path), ShownLines()), []
    folder.logs.mkdir()
    for worker, error in enumerate(["KeyError: 'a'", "KeyError: 'a'", "KeyError: 'b'"]):
        pieces.append(["", f"step 1\n{TRACEBACK}\n", f'  File "train.py", line 1\n{error}\n'])
        for piece in pieces[-1]:
            with (folder.logs / f"worker-{worker}.log").open("a") as log:
                log.write(piece)
            echo.show(worker)

    assert capfd.readouterr().out == "".join([*pieces[0], "step 1\n", *pieces[2]])
