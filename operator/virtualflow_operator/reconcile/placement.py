"""Decides which kinds of worker a job should have: from which worker groups, and on which types of GPU."""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from virtualflow_operator.reconcile.round import Round, is_leaving
from virtualflow_operator.reconcile.view import Placement, Worker

PASSED_OVER = "GroupPassedOver"
UNWANTED = "-"
"""The group of a worker that is to be moved. No real worker group can have this name."""
POOL_RETRY = 10
"""In a pool, a group that was passed over is tried again after this many timeouts."""


def placement_of(round: Round, worker: Worker) -> Placement:
    type = round.share.types.get(worker.id, "") if round.share and "" not in quota(round) else ""
    return Placement(UNWANTED if worker.id in round.moving else worker.group if round.spec.worker_groups else "", type)


def quota(round: Round) -> Counter[str]:
    """Returns how many workers the job may have on each type of GPU."""
    share = round.share
    return Counter(
        share.grant.types if share and share.type_label and share.grant and share.grant.types else {"": round.size}
    )


def wanted(round: Round) -> list[Placement]:
    """Returns a slot for each worker that the job should have, the most wanted first."""
    return _fill(round, _passed_over(round))


def probes(round: Round) -> list[Placement]:
    """Returns one extra slot for each group that was passed over, whose waiting pod shows when there is room again.

    A job in a pool gets none, because that pod would hold a unit that was granted to another job.
    """
    if round.share or not (passed := _passed_over(round)):
        return []
    slots = Counter(slot.group for slot in wanted(round))
    return [Placement(name) for name, placed in passed.items() if slots[name] <= placed < _wish(round, name)]


def match(round: Round, workers: list[Worker], slots: list[Placement]) -> tuple[list[Worker], list[Placement]]:
    """Gives each worker in turn a slot of its kind. Returns the workers that got one, and the slots that are left."""
    empty, matched = Counter(slots), []
    for worker in workers:
        if empty[kind := placement_of(round, worker)]:
            empty[kind] -= 1
            matched.append(worker)
    return matched, list(empty.elements())


def watch_groups(round: Round) -> None:
    """Notes since when each group has been short of nodes."""
    since, names = round.ledger.unschedulable, [group.name for group in round.spec.worker_groups or []]
    for name in since.keys() - set(names):
        del since[name]
    for name in names:
        own = [worker for worker in round.staff if worker.group == name]
        if any(w.unplaced and w.obstacle for w in own) or (round.refusal and round.refusal.group == name):
            since.setdefault(name, round.now)
        if name in since and (_placed(round, name) >= _wish(round, name) or _is_due_a_retry(round, name)):
            del since[name]
    if passed := _passed_over(round):
        message = (
            f"No node could be had for {round.spec.schedule_timeout_seconds} s for the worker group(s) "
            f"{', '.join(passed)}. Other groups stand in until there is one."
        )
        round.warn(PASSED_OVER, "Unschedulable", message)
    else:
        round.clear_condition(PASSED_OVER, "NoLongerShort")


def _is_due_a_retry(round: Round, name: str) -> bool:
    wait = timedelta(seconds=POOL_RETRY * round.spec.schedule_timeout_seconds)
    return bool(round.share) and round.has_passed(round.ledger.unschedulable[name] + wait)


def _passed_over(round: Round) -> dict[str, int]:
    """Returns the groups that have been short of nodes for too long, each with the number of its placed workers."""
    timeout = timedelta(seconds=round.spec.schedule_timeout_seconds)
    since = sorted(round.ledger.unschedulable.items())
    return {name: _placed(round, name) for name, moment in since if round.has_passed(moment + timeout)}


def _placed(round: Round, name: str) -> int:
    return sum(worker.group == name and not worker.unplaced and not is_leaving(worker) for worker in round.staff)


def _wish(round: Round, name: str) -> int:
    """Returns how many workers the group would get if it had the nodes."""
    others = {other: placed for other, placed in _passed_over(round).items() if other != name}
    return sum(slot.group == name for slot in _fill(round, others))


def _fill(round: Round, caps: Mapping[str, int]) -> list[Placement]:
    """Fills the groups' minimums, and then each group in turn. What is left goes back to those passed over."""
    spec, left, slots = round.spec, quota(round), list[Placement]()
    groups, label = spec.kinds_of_worker, round.share and round.share.type_label
    counts: Counter[str] = Counter()
    for group, most in [
        *((group, min(group.min_replicas, caps.get(group.name, round.size))) for group in groups),
        *((group, min(group.max_replicas, caps.get(group.name, round.size))) for group in groups),
        *((group, group.max_replicas) for group in groups),
    ]:
        for type in sorted(left):
            if not type or spec.may_run_on(group, label or "", type):
                more = max(0, min(most - counts[group.name], left[type], round.size - len(slots)))
                slots += [Placement(group.name, type)] * more
                counts[group.name] += more
                left[type] -= more
    return slots
