"""Ends a job that has no storage by handing its results to a keeper, a small pod that lives as long as the job."""

from virtualflow_operator.reconcile.round import Round, report_of, without

RESULTS_NOT_KEPT = "ResultsNotKept"
LOOK_SECONDS = 0.5
BLOCKED_LOOK_SECONDS = 3


def hand_over(round: Round) -> bool:
    """Returns whether a worker is about to complete the job, in which case no other worker is needed."""
    holders = [worker for worker in round.active if report_of(worker).has_results and not round.vanished(worker)]
    if not (holders and round.keeper):
        round.clear_condition(RESULTS_NOT_KEPT, "Resolved")
        return False
    round.decision.keeper = round.keeper.address
    round.decision.wake_in(BLOCKED_LOOK_SECONDS if round.keeper.obstacle else LOOK_SECONDS)
    if obstacle := round.keeper.obstacle:
        message = (
            f"The script has ended, and {round.name(holders[0])} holds its results until a small pod can take them. "
            f"{obstacle.message} To do without that pod, set spec.keepResults to false."
        )
        round.warn(RESULTS_NOT_KEPT, obstacle.reason, message)
        for worker in without(round.active, holders):  # They may be what fills the quota or the nodes.
            round.retire(worker)
    else:
        round.clear_condition(RESULTS_NOT_KEPT, "Resolved")
    return True
