"""Protocol bugs from the git history, put back into today's code to show that the simulation can fail."""

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

from virtualflow_operator.reconcile import handover, membership


class Edit(NamedTuple):
    function: FunctionType
    now: str
    then: str


BUGS = {
    # Until 2b4073f: a donor stayed in the membership after its handover, so newcomers waited for its answer.
    "donor-kept": [
        Edit(handover._conclude_group, "_dismiss_donors(round)", "[round.retire(donor) for donor in round.donors]"),
        Edit(membership._revise_group, "or len(donors) <", "or bool(ledger.change) and len(donors) <"),
    ],
    # In 0.2.0: after a lost message, a job that was being suspended waited for ever.
    "endless-drain": [Edit(membership._is_stuck, "bool(exchanging ", "bool(members ")],
    # In 0.2.0: so did a job whose very last exchange lost a message, since finished workers do not count as waiting.
    "endless-last-step": [Edit(membership._is_stuck, " if r.state != State.FINISHED", "")],
}


@contextlib.contextmanager
def put_back(name: str | None) -> Iterator[None]:
    edits = BUGS[name] if name else []
    originals = [edit.function.__code__ for edit in edits]
    try:
        for function, now, then in edits:
            source = inspect.getsource(function)
            assert source.count(now) == 1, f"{function.__name__} has changed: put the bug '{name}' back in its new form"
            module = compile(source.replace(now, then), f"<{name}>", "exec")
            [function.__code__] = [constant for constant in module.co_consts if inspect.iscode(constant)]
        yield
    finally:
        for edit, code in zip(edits, originals, strict=True):
            edit.function.__code__ = code
