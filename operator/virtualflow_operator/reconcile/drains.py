"""Letting nodes be emptied, while one worker that holds the state is always left."""

from virtualflow_operator.reconcile.round import Round, ids, is_finished, is_leaving

DRAIN_WAITS = "DrainWaits"


def guard(round: Round) -> None:
    """A job of one worker has no second that could outlive it. So it relies on its checkpoint, or else moves."""
    can_move = round.spec.checkpoint is None and any(w.draining is not None for w in round.workers.values())
    round.ledger.guarded = round.size > 1 or (round.size == 1 and can_move)
    members = [member for member in round.members if not is_leaving(member)]
    if not (round.ledger.guarded and len(members) == 1 and members[0].draining):
        round.clear_condition(DRAIN_WAITS, "NotHeldUp")
        return
    if round.size == 1 and not is_finished(members[0]):
        round.moving.add(members[0].id)
    cure = "Suspend the job" if round.spec.checkpoint else "Delete the pod, which starts the job over,"
    message = (
        f"The node of {round.name(members[0])} is being emptied, but that worker alone holds the state. It can be "
        f"evicted once another has joined. {cure} to free the node now."
    )
    round.warn(DRAIN_WAITS, "LastCopy", message)


def mark_holders(round: Round) -> None:
    """Evictions are counted against the pods that are ready, so that is those that hold the state and stay."""
    joined = {worker.name for worker in round.status.workers}
    holders = ids(member for member in round.members if round.name(member) in joined)
    for worker in round.workers.values():
        if worker.ready not in (None, worker.id in holders) and not (worker.exit or worker.disrupted):
            round.decision.mark_ready[worker.id] = worker.id in holders
