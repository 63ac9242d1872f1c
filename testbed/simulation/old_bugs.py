"""Protocol bugs from the git history, put back into today's code to show that the simulation can fail."""

import contextlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

from virtualflow_operator.reconcile import audits, failures, handover, membership


class Edit(NamedTuple):
    """A piece of a function's source as it is now, and as it was then."""

    function: FunctionType
    now: str
    then: str


class Bug(NamedTuple):
    """The edits that put a bug back, and the kinds of fault that show it soonest."""

    edits: list[Edit]
    faults: list[str]


BUGS = {
    # Until 2b4073f, a leaving worker stayed in the membership after its handover, so newcomers waited for its answer.
    "leaver-kept": Bug(
        [
            Edit(handover._conclude_group, "_dismiss_leavers(round)", "[round.retire(each) for each in round.leavers]"),
            Edit(membership._revise_group, "or len(leavers) <", "or bool(ledger.change) and len(leavers) <"),
        ],
        ["evict"],
    ),
    # Until 9bd07f3, a job that was being suspended waited for ever after a lost message.
    "endless-drain": Bug(
        [Edit(membership._is_stuck, "bool(exchanging ", "bool(members ")], ["suspend", "lose_one_message"]
    ),
    # Until 14f0f5d, so did a job whose very last exchange lost a message, since a finished worker does not wait.
    "endless-last-step": Bug([Edit(membership._is_stuck, " if r.state != State.FINISHED", "")], ["lose_one_message"]),
    # Until 69e4bff, a worker that never answered was never replaced.
    "silent-start": Bug(
        [Edit(failures._fault, "if not round.has_answered(worker) and", "if False and")], ["hang_at_start"]
    ),
    # Until 549e98c, the third worker of a tie-break waited for a peer that had been lost meanwhile.
    "peer-lost-in-tie-break": Bug(
        [Edit(audits.settle, "_forget_the_lost(round)", "pass")], ["compute_wrongly", "kill"]
    ),
    # Until ccd2123, a job went back only to a faulty worker's last passed audit, and kept its earlier wrong results.
    "passed-audits-trusted": Bug(
        [Edit(audits._drop, " and round.spec.audit and round.spec.audit.trust_passed_audits", "")],
        ["compute_wrongly_at_times"],
    ),
}


@contextlib.contextmanager
def put_back(name: str | None) -> Iterator[None]:
    edits = BUGS[name].edits if name else []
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
