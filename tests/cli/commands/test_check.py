import sys
from pathlib import Path

import pytest

from tests.cli.in_process import call
from tests.cli.steps import PYTHON_PATH

SCRIPT = Path(__file__).with_name("checked_script.py")


def check(folder, broken, *flags):
    (folder / "model.txt").write_text("precious")
    result = call("check", *flags, "--", sys.executable, SCRIPT, cwd=folder, env={"BROKEN": broken})
    assert [path.read_text() for path in folder.iterdir()] == ["precious"]
    return result


@pytest.mark.parametrize(
    ("mistake", "code", "phrases"),
    [
        ("", 0, ["differs in every run: the process.", "all state was the same, bit for bit, for 10 steps"]),
        ("local state", 1, ["NOT SAFE to run elastic. The first state that differs is the worker's number"]),
        ("no seed", 1, ["NOT SAFE: even two undisturbed runs end with other weights."]),
    ],
)
@pytest.mark.slow
def test_the_verdict_tells_state_that_does_not_travel_from_state_that_always_differs(tmp_path, mistake, code, phrases):
    env = {"MISTAKE": mistake, "PYTHONPATH": PYTHON_PATH}
    result = call("check", "--", sys.executable, SCRIPT.with_name("numpy_checked_script.py"), cwd=tmp_path, env=env)
    assert result.returncode == code and all(phrase in result.stdout for phrase in phrases), result


@pytest.mark.slow
def test_a_script_whose_state_travels_is_safe_and_its_clock_is_no_fault(tmp_path):
    result = check(tmp_path, "")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "differs in every run: Keeper.started." in result.stdout
    assert "all state was the same, bit for bit, for 33 steps" in result.stdout


@pytest.mark.slow
def test_each_attribute_that_does_not_travel_is_named(tmp_path):
    result = check(tmp_path, "attributes", "--virtual-nodes", 4)
    assert result.returncode == 1, result.stdout + result.stderr
    assert "The first state that differs is Keeper.counts, at step 8, in vf call 1." in result.stdout
    assert "Then: Keeper.first, Keeper.note, Keeper.seeds." in result.stdout


@pytest.mark.slow
def test_draws_between_calls_that_differ_are_found(tmp_path):
    result = check(tmp_path, "randomness", "--virtual-nodes", 4)
    assert result.returncode == 1, result.stdout + result.stderr
    assert "The workers' data differ in vf call 3, in: train data's inputs" in result.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give the command"),
        (["--", "no-such-program"], "no-such-program"),
        (["--", sys.executable, "-c", "1 / 0"], "ZeroDivisionError"),
        (["--", sys.executable, "-c", "pass"], "must call vf.init()"),
        (["--virtual-nodes", "1", "--", sys.executable], "no second worker can join"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_the_cause(tmp_path, words, cause):
    result = call("check", *words, cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr, result.stderr
