"""Driving a call one iteration at a time."""

import pytest

from virtualflow.core.errors import FatalError
from virtualflow.core.open_call import OpenCall, run_to_end
from virtualflow.core.task import Interrupted


class CountingGroup:
    size, rank, chief_rank, nodes = 1, 0, 0, range(1)
    exchanges = 0

    def gather(self, compute):
        self.exchanges += 1
        return [compute(0)]


def iterations(group, count, errors):
    """Like the elastic loop, it runs an interrupted iteration again, and passes other errors on."""
    while count:
        try:
            yield group
            count -= 1
        except BaseException as error:
            errors.append(error)
            if not isinstance(error, Interrupted):
                raise
    return "result"


class Raising:
    def __init__(self, *errors):
        self.errors = list(errors)

    def advance(self, group):
        if self.errors:
            raise self.errors.pop(0)


def test_every_iteration_makes_an_exchange_even_if_its_body_makes_none():
    with OpenCall(iterations(shared := CountingGroup(), 3, [])) as call:
        for index, group in enumerate(call):
            if index == 1:
                group.gather(str)

    assert (shared.exchanges, call.result, call.next_iteration()) == (3, "result", None)


def test_an_error_in_the_body_reaches_both_the_loop_and_the_script():
    errors = []
    with pytest.raises(KeyError) as raised, OpenCall(iterations(CountingGroup(), 3, errors)) as call:
        call.next_iteration()
        raise KeyError

    assert errors == [raised.value]


def test_a_loop_may_be_left_only_in_the_calls_last_iteration():
    with OpenCall(iterations(CountingGroup(), 1, [])) as call:
        call.next_iteration()
    assert call.result == "result"

    with pytest.raises(FatalError, match="before its end"), OpenCall(iterations(CountingGroup(), 2, [])) as call:
        call.next_iteration()


def test_an_interrupted_advance_is_run_again():
    errors = []

    assert run_to_end(Raising(cause := Interrupted()), iterations(CountingGroup(), 2, errors)) == "result"
    assert errors == [cause]


def test_a_stop_iteration_from_the_scripts_code_keeps_its_type():
    with pytest.raises(StopIteration, match="of a callback"):
        run_to_end(Raising(StopIteration("of a callback")), iterations(CountingGroup(), 2, []))
