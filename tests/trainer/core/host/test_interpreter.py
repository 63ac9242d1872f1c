"""A test that ends an interpreter runs one of its own."""

import subprocess
import sys

import pytest

LISTEN = """
import sys, threading
from sys import exit as leave
from concurrent.futures import ThreadPoolExecutor
from virtualflow.core.host.interpreter import on_script_end, on_uncaught_exception
"""


def run(script):
    return subprocess.run([sys.executable, "-c", LISTEN + script], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("ending", "heard", "status"),
    [
        ("pass", "None", 0),
        ("sys.exit()", "None", 0),
        ("sys.exit(3)", "3", 3),
        ("raise SystemExit(1)", "1", 1),
        ("raise SystemExit", "None", 0),
        ("exit(4)", "4", 4),
        ("leave(7)", "7", 7),
        ("class Stop(SystemExit): pass\nraise Stop(5)", "5", 5),
        ("try: sys.exit(3)\nexcept SystemExit as stop: assert stop.code == 3", "None", 0),
        ("try: sys.exit(3)\nexcept SystemExit as stop: stop.code = 6; raise", "6", 6),
        ("sys.exit('no data')", "'no data'", 1),
        ("import argparse; argparse.ArgumentParser().error('bad flag')", "2", 2),
        ("threading.Thread(target=sys.exit, args=[3]).start()", "None", 0),
    ],
)
def test_the_listener_hears_the_main_threads_exit_code_and_the_process_still_exits_with_it(ending, heard, status):
    done = run(f"on_script_end(lambda code: print(repr(code)))\n{ending}")
    assert (done.stdout.strip(), done.returncode) == (heard, status), done.stderr


@pytest.mark.parametrize("ending", ["sys.exit(3)", "leave(3)"])
def test_it_is_heard_in_a_script_that_has_frozen_the_collector(ending):
    done = run(f"import gc; gc.freeze()\non_script_end(print)\n{ending}")
    assert (done.stdout, done.returncode) == ("3\n", 3), done.stderr


def test_from_python_3_12_on_nothing_of_the_interpreters_is_replaced():
    done = run("""
before = sys.exit, vars(SystemExit)["code"]
on_script_end(lambda code: None)
print(before == (sys.exit, vars(SystemExit)["code"]))
""")
    assert done.stdout == f"{sys.version_info >= (3, 12)}\n", done.stderr


def test_the_listener_can_use_an_executor_which_an_atexit_hook_cannot():
    done = run("""
import atexit

def submit(who):
    try:
        print(who, ThreadPoolExecutor(1).submit(str, "ran").result())
    except RuntimeError:
        print(who, "was refused")

atexit.register(submit, "atexit")
on_script_end(lambda code: submit("listener"))
""")
    assert done.stdout.splitlines() == ["listener ran", "atexit was refused"], done.stderr


def test_the_listener_runs_before_python_waits_for_other_threads():
    done = run("""
ended = threading.Event()
threading.Thread(target=lambda: print(ended.wait(20))).start()
on_script_end(lambda code: ended.set())
""")
    assert done.stdout == "True\n", done.stderr


def test_an_uncaught_exception_is_heard_before_the_end_and_still_reaches_the_earlier_hook():
    done = run("""
sys.excepthook = lambda kind, error, trace: print("earlier hook", error)
on_uncaught_exception(lambda error: print("heard", error))
on_script_end(lambda code: print("end", code))
raise ValueError("boom")
""")
    assert (done.stdout.splitlines(), done.returncode) == (["heard boom", "earlier hook boom", "end None"], 1)
