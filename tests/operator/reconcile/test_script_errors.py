import pytest

from tests.operator.reconcile.test_incidents import crash_all
from tests.operator.reconcile.world import World
from virtualflow_api.messages import Outcome, Verdict
from virtualflow_operator.reconcile.view import Exit

NOISE = "I0000 cudart_stub.cc:31] Could not find cuda drivers on your machine, GPU will not be used.\n"


def traceback(error, line=7):
    return (
        f'Traceback (most recent call last):\n  File "/app/train.py", line {line}, in <module>\n    fetch(x.cuda())\n'
        f'  File "/opt/venv/lib/python3.11/site-packages/lib.py", line 1, in fetch\n    ^^^^\n{error}\n'
    )


def raised(error, line=7):
    return Exit(1, Outcome(verdict=Verdict.CRASHED, message=traceback(error, line)).to_json())


SHAPE = raised("ValueError: In Dense.call().\n\n\x1b[1mWrong shape\x1b[0m\n\nArguments:\n  • mask=None")


def crash(world, id, exit=SHAPE):
    world.pods[id].exit = world.pods[id].seen_exit = exit
    world.reconcile()


def ending(world, exits, at_once=True):
    """Crashes all workers with each exit in turn, again and again, and returns the reason for which the job fails."""
    turn = 0
    while not world.run(1).status.finished:
        if world.pods:
            crash_all(world, exits[turn % len(exits)], at_once)
            turn += 1
    return world.status.condition("Failed").reason


@pytest.mark.parametrize(("replicas", "at_once"), [(1, True), (2, False), (8, True), (8, False)])
def test_a_mistake_costs_two_tries_and_its_traceback_is_told_once(replicas, at_once):
    world = World(replicas)
    assert (ending(world, [SHAPE], at_once), len(world.created)) == ("ScriptError", 2 * replicas)

    *crashes, last = (event.message for event in world.events if event.warning)
    assert last.count("Traceback") == 1 and "\nWrong shape\n" in last
    assert "job-0 exited with code 1: ValueError: In Dense.call(). (at train.py:7)" in crashes
    assert not any("\n" in message for message in crashes)


@pytest.mark.parametrize(
    "exit",
    [
        Exit(1, NOISE + traceback("ModuleNotFoundError: No module named 'pandas'")),
        Exit(1, '  File "/app/train.py", line 1\n    def (\n        ^\nSyntaxError: invalid syntax\n'),
        Exit(1, traceback("KeyError: 'a'")[10:]),  # The start of a log's end is cut anywhere.
        Exit(2, "usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --epoch 3\n"),
        Exit(2, "python: can't open file '/app/trian.py': [Errno 2] No such file or directory\n"),
        raised("RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x5 and 4x2)"),
        raised("tensorflow.python.framework.errors_impl.InvalidArgumentError: Graph execution error:"),
    ],
)
def test_these_are_mistakes(exit):
    world = World(2)
    assert (ending(world, [exit]), len(world.created)) == ("ScriptError", 4)
    assert "cudart" not in world.status.last_failure


@pytest.mark.parametrize(
    "exits",
    [
        [raised("OSError: s3://x cannot be reached.")],
        [raised("FileNotFoundError: [Errno 2] No such file or directory: 'data.csv'")],
        [raised("json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)")],
        [raised("ValueError: Couldn't connect to the hub.")],
        [raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")],
        [raised("RuntimeError: DataLoader worker (pid 9) exited unexpectedly")],
        [raised("ImportError: libcuda.so.1: cannot open shared object file")],
        [raised("BrokenPipeError\n\nDuring handling of the above exception:\n\n" + traceback("KeyError: 'a'"))],
        [Exit(1, "pip: Connection refused\n" + traceback("ModuleNotFoundError: No module named 'pandas'"))],
        [Exit(137, traceback("ValueError: It was caught and printed."))],
        [Exit(1, "The script ended with SystemExit(1).")],
        [raised("ValueError", line=7), raised("ValueError", line=8)],
        [SHAPE, Exit(137)],
    ],
)
def test_what_may_pass_gets_every_try(exits):
    world = World(2)
    assert (ending(world, exits), len(world.created)) == ("BackoffLimitExceeded", 14)


def test_a_job_outlives_a_bad_node_while_another_worker_is_still_starting():
    world = World(2).run(1)
    world.new_pods = {"node": "bad"}
    for id in (0, 2, 3, 4):
        while id not in world.pods:
            world.now = world.status.ledger.not_before
            world.reconcile()
        crash(world, id)
    assert not world.status.finished and world.status.suspect_nodes == {"bad"}

    assert world.run(40).status.replicas == 2 and world.status.suspect_nodes == set()


def test_a_mistake_in_the_middle_of_training_ends_the_job_if_it_comes_back_before_any_progress():
    world = World(2).run(40)
    for _ in range(2):
        for id, pod in world.pods.items():
            pod.exit = SHAPE
            world.poll(id)
        world.reconcile()  # The ports are closed before the exit codes arrive.
        crash_all(world, SHAPE, at_once=False)
        world.run(20)
    assert world.status.condition("Failed").reason == "ScriptError"


def test_progress_or_a_new_template_starts_the_count_again():
    world = World(1).run(20)
    crash_all(world, SHAPE, at_once=True)
    crash_all(world.run(60), SHAPE, at_once=True)
    world.job.spec.template["spec"]["containers"][0]["image"] = "two"
    crash_all(world.run(20), SHAPE, at_once=True)
    assert not world.status.finished


def test_an_error_at_the_start_of_a_script_that_has_trained_before_gets_every_try():
    world = World(2).run(20)
    crash_all(world, Exit(None), at_once=True)
    assert ending(world, [SHAPE]) == "BackoffLimitExceeded"
