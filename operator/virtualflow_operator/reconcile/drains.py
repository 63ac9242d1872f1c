"""Lets nodes be drained, while always keeping one worker that holds the state."""

from virtualflow_operator.reconcile.round import Round, ids, is_finished, is_leaving

DRAIN_WAITS = "DrainWaits"


def guard(round: Round) -> None:
    """Decides whether evictions must spare a worker. A sole worker relies on its checkpoint, or else moves first."""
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
    """Marks as ready the members that hold the state, since a disruption budget counts only ready pods."""
    joined = {worker.name for worker in round.status.workers}
    holders = ids(member for member in round.members if round.name(member) in joined)
    for worker in round.workers.values():
        if worker.ready not in (None, worker.id in holders) and not (worker.exit or worker.disrupted):
            round.decision.mark_ready[worker.id] = worker.id in holders
