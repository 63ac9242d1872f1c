from virtualflow_cli import repeats
from virtualflow_cli.output_lines import Line
from virtualflow_cli.repeats import TRACEBACK, Repeats


def traceback(line, error):
    return [TRACEBACK, '  File "train.py", line 1, in <module>', f'  File "train.py", line {line}, in load', error]


def printed(worker, texts):
    return [Line(worker, text) for text in texts]


def shown(lines):
    return [line.shown for line in Repeats().left_out_of(lines)]


def test_a_line_comes_as_often_as_one_worker_prints_it():
    lines = printed("a", ["start", "tick", "tick"]) + printed("b", ["start", "own", "tick", "tick", "tick"])
    assert shown(lines) == ["[a] start", "[a] tick", "[a] tick", "[b] own", "[b] tick"]


def test_a_traceback_comes_once_however_workers_take_turns_and_another_comes_whole():
    same, other = traceback(7, "KeyError: 'x'"), traceback(9, "KeyError: 'x'")
    a, b = printed("a", same), printed("b", same)
    lines = [a[0], b[0], b[1], a[1], a[2], b[2], b[3], a[3], *printed("c", other), *printed("d", other[:2])]
    assert shown(lines) == [line.shown for line in b + printed("c", other) + printed("d", other[:2])]


def test_a_remark_quotes_a_traceback_only_if_it_has_not_been_shown():
    lines = traceback(7, "KeyError: 'x'")
    remark = Line(None, "\n".join(["a exited with code 1:", *lines]))
    short = "[virtualflow] a exited with code 1: KeyError: 'x' (at train.py:7)"
    assert shown([remark, remark]) == [remark.shown, short]
    assert shown([*printed("a", lines), remark])[-1] == short


def test_a_later_chief_is_heard_but_its_traceback_is_no_news(monkeypatch):
    monkeypatch.setattr(repeats, "MEMORY_SECONDS", -1)
    lines = ["saved", *traceback(7, "KeyError: 'x'")]
    assert shown(printed("a", lines) + printed("b", lines))[len(lines) :] == ["[b] saved"]
