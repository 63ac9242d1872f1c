"""Decides who is in the group.

A worker gives up forming a group only when that group is interrupted. So a membership either follows one that is in
effect, or interrupts it: otherwise some members could wait in the old group and some in the new.
"""

from collections import Counter
from itertools import takewhile

from virtualflow_api.messages import Membership, Peer, State
from virtualflow_api.status import Change
from virtualflow_operator.reconcile import gangs, nccl, placement
from virtualflow_operator.reconcile.round import Round, also_in, ids, is_finished, is_leaving, report_of, without
from virtualflow_operator.reconcile.view import Worker

# Newcomers that were started together are admitted together, if the last is ready within this time of the first.
GATHER_SECONDS = 5


def revise(round: Round) -> None:
    _revise_group(round)
    _choose_acting_chief(round)


def _revise_group(round: Round) -> None:
    old, ledger = round.status.membership, round.ledger
    old.standbys = _peers(round.standbys)
    members, leavers = _present(round, round.members), _present(round, round.leavers)
    lost = len(members) < len(old.members) or len(leavers) < len(old.leavers)
    stuck = not lost and _is_stuck(round, members, leavers)
    preempted = [member for member in members if is_leaving(member)]
    forming = bool(ledger.change and old.members)
    if forming and not (lost or stuck or preempted):
        return

    staying = sorted(without(members, preempted), key=lambda member: member.id != old.chief)
    seated = gangs.seats(round)  # A standby's pod is not ready, and Kueue would evict its whole gang for that.
    slow = [member for member in staying if report_of(member).too_slow == old.number and member.id not in seated]
    slow = slow if len(slow) < len(staying) else []
    staying = without(staying, slow)
    reserves = [] if staying else _reserves(round, leavers if lost else [])
    chosen = _choose(round, staying, reserves + without(_admit(round), reserves))
    group = sorted(chosen, key=lambda worker: worker.id)
    nccl_obstacle = nccl.obstacle(round, group)
    other_engine = len(group) > 1 and group == members and bool(nccl_obstacle) != bool(old.nccl_obstacle)
    if not (lost or stuck or other_engine or group != members):
        return

    intent = "Standby" if slow else "Regrouped" if other_engine else _intent(round, group)
    round.status.membership = Membership(
        number=old.number + 1,
        members=_peers(group),
        chief=next((worker.id for worker in also_in(staying + chosen, chosen)), None),
        leavers=_peers(without(leavers + members, group)),
        standbys=_peers(without(round.standbys + slow, group)),
        interrupts=old.number if lost or stuck or forming else old.interrupts,
        nccl_obstacle=nccl_obstacle,
    )
    # Other workers may well reach each other, and may be all that holds the state.
    ledger.regroups = 0 if lost or group != members else ledger.regroups + stuck
    reason = "WorkerLost" if lost else "Preempted" if preempted else "Regrouped" if stuck else intent
    change = ledger.change or Change(reason=reason, since=round.now, workers=round.status.replicas)
    if lost or reason == "Suspended":
        change.reason = reason
    change.furthest_step = ledger.furthest_step
    ledger.change = change
    round.decision.wake_in(0)


def _choose(round: Round, staying: list[Worker], ready: list[Worker]) -> list[Worker]:
    """Returns the next group's members.

    A member whose worker group is no longer wanted stays until its successor is ready. One that is to move stays only
    until some other worker can train, since its successor may wait for its quota. One on a type of GPU that the pool
    has taken away goes at once, since another job waits for that GPU.
    """
    chosen, _ = placement.match(round, gangs.seated_first(round, staying + ready), placement.wanted(round))
    if chosen:
        staying = [member for member in staying if member.id not in round.moving]
    left = placement.quota(round) - Counter(placement.placement_of(round, worker).type for worker in chosen)
    ranks = {group.name: rank for rank, group in enumerate(round.spec.kinds_of_worker)}
    for member in sorted(without(staying, chosen), key=lambda member: ranks.get(member.group, len(ranks))):
        type = placement.placement_of(round, member).type
        if left[type] and len(chosen) < round.size:
            chosen.append(member)
            left[type] -= 1
    return chosen


def _reserves(round: Round, leavers: list[Worker]) -> list[Worker]:
    """Returns the leaving workers and standbys that could train. With no member left, they beat waiting for a pod."""
    workers = leavers + without(round.standbys, round.leavers)
    return [
        w for w in workers if w.contact.report and not (w.contact.silent_seconds or is_leaving(w) or is_finished(w))
    ]


def _present(round: Round, workers: list[Worker]) -> list[Worker]:
    """Drops vanished workers at once if others are waiting for them. The chief also vanishes when it is done."""
    if any(not round.vanished(worker) and not is_finished(worker) for worker in round.members + round.leavers):
        return [worker for worker in workers if not round.vanished(worker)]
    return workers


def _is_stuck(round: Round, members: list[Worker], leavers: list[Worker]) -> bool:
    number = round.status.membership.number
    reports = [report_of(worker) for worker in members + leavers]
    if any(report.formed and report.formed.number == number and report.iterations for report in reports):
        round.ledger.regroups = 0
    if any(report.broken == number for report in reports) and number:
        return True
    # Leaving workers with nobody to hand over to may be in their old group's exchange until that is interrupted.
    exchanging = members or (leavers and round.status.membership.interrupts < number - 1)
    # When everyone waits, nobody is working: a message was lost, or they cannot reach each other.
    silence, unfinished = round.spec.silence_seconds, [r for r in reports if r.state != State.FINISHED]
    return bool(exchanging and unfinished) and all(r.seen == number and r.waiting_seconds > silence for r in unfinished)


def _admit(round: Round) -> list[Worker]:
    newcomers = [worker for worker in round.newcomers if worker.address and not round.vanished(worker)]
    ready = [w for w in newcomers if report_of(w).state == State.READY and not w.contact.silent_seconds]
    ready = [worker for worker in ready if not nccl.is_being_checked(round, worker)]
    if round.moving:
        ready = [worker for worker in ready if not worker.draining]
    starting = without(newcomers, ready + round.standbys)
    if starting and all(report_of(worker).waiting_seconds < GATHER_SECONDS for worker in ready):
        return also_in(ready, round.standbys)
    return ready


def _intent(round: Round, group: list[Worker]) -> str:
    resizes = round.status.resizes
    if round.size == 0:
        return "Suspended"
    if resizes and resizes[-1].reason == "Suspended":
        return "Resumed"
    if ids(group) & ids(round.standbys):
        return "Recovered"
    if round.members and (not group or (len(group) == len(round.members) and group != round.members)):
        return "Moved"
    troubles = takewhile(lambda resize: resize.reason not in ("Scaled", "Resumed"), reversed(resizes))
    before_troubles = max((resize.from_ for resize in troubles), default=0)
    return "Replaced" if round.status.replicas < len(group) <= before_troubles else "Scaled"


def _choose_acting_chief(round: Round) -> None:
    # A worker that has just vanished may have completed the job. Nobody may start writing over its files.
    reports = [report for worker in round.newcomers + round.members if (report := worker.contact.report)]
    # A worker that has been a member is already past the chief-only code that was left undone.
    candidates = [r.id for r in reports if r.state in (State.STARTING, State.READY) and not r.formed]
    round.decision.vanished = [worker.id for worker in round.active if round.vanished(worker)]
    if round.decision.vanished:
        candidates = []
    if round.ledger.acting_chief not in candidates:
        round.ledger.acting_chief = min(candidates, default=None)


def _peers(workers: list[Worker]) -> list[Peer]:
    return [Peer(id=worker.id, address=worker.address or "") for worker in workers]
