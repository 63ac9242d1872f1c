"""Leaves alone a group whose protocol the operator does not speak, as after an upgrade.

Its workers train on by themselves. The operator could neither hand their state over nor have it saved, so anything
that it did to them would lose progress.
"""

from virtualflow_api.messages import PROTOCOL
from virtualflow_operator.reconcile.round import Round
from virtualflow_operator.reconcile.view import Worker

PROTOCOL_MISMATCH = "ProtocolMismatch"


def leave_alone(round: Round) -> bool:
    """Returns whether a worker that may hold the state speaks another protocol. Nothing may be done to the job then."""
    holders = [worker for worker in round.members + round.leavers if not _is_lost(round, worker)]
    if foreign := next((worker for worker in holders if worker.contact.other_protocol is not None), None):
        message = (
            f"The workers speak protocol {foreign.contact.other_protocol}, and the operator {PROTOCOL}. They are left "
            "to train to their end, and until then the job is not resized, suspended, repaired or held to a deadline. "
            "To regain control, go back to the operator's release that started them."
        )
        round.warn(PROTOCOL_MISMATCH, "LeftAlone", message)
        return True
    # An operator that has just started has heard from nobody yet.
    known = round.status.condition(PROTOCOL_MISMATCH)
    if known and known.status == "True" and holders and not any(worker.contact.report for worker in holders):
        return True
    round.clear_condition(PROTOCOL_MISMATCH, "Resolved")
    return False


def _is_lost(round: Round, worker: Worker) -> bool:
    """Requires a disrupted pod as well as silence, since it may be the operator that is cut off."""
    return worker.disrupted and worker.contact.lifeless_seconds > round.spec.silence_seconds
