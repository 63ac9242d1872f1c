"""What follows when an audit finds results that differ: a tie-break, and a restart from a state that can be trusted.

In a tie-break, the two suspects and a third worker recompute the same things from one state. No worker can go back in
its script or its data, so afterwards all are replaced, and the new ones resume from a checkpoint.
"""

from datetime import timedelta

from virtualflow_api.audit import AuditResult, Dispute, Position, Rollback, TieBreak
from virtualflow_api.messages import Membership
from virtualflow_api.status import MAX_WRONG_WORKERS, AuditLedger, Change, OpenDispute, WrongWorker
from virtualflow_operator.reconcile import history, placement, staffing
from virtualflow_operator.reconcile.failures import START_SECONDS, Failure
from virtualflow_operator.reconcile.round import Round, ids, is_leaving, report_of, without
from virtualflow_operator.reconcile.verdicts import Culprit, culprits
from virtualflow_operator.reconcile.view import Worker

MISMATCH = "AuditMismatch"
WRONG_WORKER = "WrongWorker"
MAX_REPEATS = 3
MAX_ROLLBACKS = 16
MAX_NODES = 1024
_START = [0, 0, 0]


def watch(round: Round) -> OpenDispute | None:
    """Opens a dispute if a worker reports one, and returns the dispute that holds the job up, if any."""
    if not (round.spec.audit or round.ledger.audit):
        return None
    ledger = round.ledger.audit = round.ledger.audit or AuditLedger()
    holders = round.members + round.leavers
    for worker in holders:
        has_room = worker.node in ledger.first_positions or len(ledger.first_positions) < MAX_NODES
        if worker.node and has_room and (since := report_of(worker).since):
            ledger.first_positions[worker.node] = min(since, ledger.first_positions.get(worker.node, since))
    reported = {worker.id: dispute for worker in holders if (dispute := report_of(worker).dispute)}
    if reported and not ledger.open:
        ledger.open = _open(round, reported)
    return ledger.open


def _open(round: Round, reported: dict[int, Dispute]) -> OpenDispute:
    dispute = next(iter(reported.values()))
    suspects = [suspect.worker for suspect in dispute.suspects]
    members = suspects if dispute.third is None else [*suspects, dispute.third]
    source = next((worker for worker in reversed(members) if worker in reported), min(reported))
    nodes = {worker.id: worker.node for worker in round.workers.values() if worker.id in suspects and worker.node}
    opened = OpenDispute(
        dispute=dispute, tie_break=TieBreak(source=source, members=members), since=round.now, nodes=nodes
    )
    third = (
        "A third is started to decide." if dispute.third is None else f"{round.job.worker_name(dispute.third)} decides."
    )
    round.warn(MISMATCH, "ResultsDiffer", f"{_summary(round, opened)} {third}")
    round.ledger.acting_chief = None
    return opened


def settle(round: Round, case: OpenDispute) -> Failure | None:
    """Takes the tie-break a step further. Returns a failure if the job must end."""
    dispute, suspects = case.dispute, round.among(suspect.worker for suspect in case.dispute.suspects)
    _forget_the_lost(round)
    third = _choose_third(round, case)
    recomputations = {worker.id: said for worker in suspects if (said := report_of(worker).recomputation)}
    deciding = third and report_of(third).recomputation
    has_source = any(not round.vanished(worker) for worker in round.among([case.tie_break.source]))
    if deciding and deciding.kind != dispute.kind:
        return _stop(round, case, "NoThirdWorker", "The third worker's hardware or versions give other bits anyway.")
    if deciding:
        has_all_results = len(recomputations) == len(suspects) or not has_source
        if has_all_results or round.has_passed(case.since + timedelta(seconds=round.spec.step_deadline_seconds)):
            return _conclude(round, case, culprits(dispute, recomputations, deciding))
    elif not has_source:
        _go_on_undecided(round, case, "A worker was lost before a third could decide.")
    elif cause := _lack_of_third(round, case, third):
        return _stop(round, case, "NoThirdWorker", f"No third worker could be had to decide between them: {cause}")
    elif not third and round.job.status.ledger.audit != round.ledger.audit:
        round.decision.wake_in(0)  # A pod is made from the stored status.
    elif not third:
        staffing.add_one(round, placement.placement_of(round, (suspects or round.members + round.leavers)[0]))
    return None


def _forget_the_lost(round: Round) -> None:
    """Drops lost workers from the membership, because a newcomer waits for an answer from every peer."""
    membership, living = round.status.membership, ids(round.active)
    if any(peer.id not in living for peer in membership.peers):
        membership.members = [peer for peer in membership.members if peer.id in living]
        membership.leavers = [peer for peer in membership.leavers if peer.id in living]
        membership.number += 1


def _choose_third(round: Round, case: OpenDispute) -> Worker | None:
    """Returns the worker that decides. Other newcomers are retired, since each would fetch the state."""
    members = round.among([] if case.dispute.third is None else [case.dispute.third])
    groups = {worker.group for worker in round.among(case.tie_break.members)}
    newcomers = [w for w in round.newcomers if w.group in groups and not (report_of(w).formed or is_leaving(w))]
    chosen = (members or sorted(newcomers, key=staffing.promise))[:1]
    for worker in without(round.newcomers, chosen):
        round.retire(worker)
    return next(iter(chosen), None)


def _lack_of_third(round: Round, case: OpenDispute, third: Worker | None) -> str | None:
    """Returns why no third worker can be had, once it is time to give up on one."""
    seconds = round.spec.schedule_timeout_seconds
    if third:
        cause = third.obstacle.message if third.obstacle and third.unplaced else None
    else:
        is_full = round.share and round.share.room == 0
        cause = round.refusal.message if round.refusal else "The pool has no room." if is_full else None
    if cause and round.has_passed(case.since + timedelta(seconds=seconds)):
        return f"none had a node after scheduleTimeoutSeconds ({seconds}). {cause}"
    seconds += START_SECONDS + round.spec.step_deadline_seconds
    return (
        f"none gave a result within {seconds} s." if round.has_passed(case.since + timedelta(seconds=seconds)) else None
    )


def _conclude(round: Round, case: OpenDispute, found: list[Culprit]) -> Failure | None:
    ledger, step = round.ledger.audit, case.dispute.step
    assert ledger
    if len(found) > 1:
        cause = "A third got yet another result. Either the script is not deterministic, or several devices are faulty."
        return _stop(round, case, "ResultsNotRepeatable", f"{cause} Try it with `virtualflow check`.")
    steps = round.spec.audit.every_steps if round.spec.audit else 0
    ledger.repeats = ledger.repeats + 1 if step <= ledger.last_step + 2 * steps else 1
    ledger.last_step = step
    if ledger.repeats > MAX_REPEATS:
        cause = f"That has happened {ledger.repeats} times in a row, each time with new workers."
        hint = "Look for code that depends on the worker, such as code that changes weights only on the chief."
        return _stop(round, case, "ResultsNotRepeatable", f"{cause} {hint}")
    if found:
        _drop(round, case, found[0])
    else:
        _go_on_undecided(round, case, "Neither was wrong again, so a third could not tell which one had been.")
    return None


def _drop(round: Round, case: OpenDispute, culprit: Culprit) -> None:
    dispute, worker = case.dispute, culprit.result.worker
    wrong = WrongWorker(
        name=round.job.worker_name(worker), node=case.nodes.get(worker), gpu=culprit.gpu, step=dispute.step
    )
    round.status.wrong_workers = [*(round.status.wrong_workers or []), wrong][-MAX_WRONG_WORKERS:]
    if culprit.result.fully_checked:
        position, back = dispute.passed, "before that step, since all its earlier results were checked"
    elif culprit.lasts and round.spec.audit and round.spec.audit.trust_passed_audits:
        position, back = dispute.passed, "before its last passed audit, trusting that the fault began after that"
    else:
        position = min(dispute.passed, _untouched(round, case, culprit.result))
        back = "before that worker joined, since a fault that comes and goes can pass audits"
    message = f"{_named(round, case, worker, culprit.gpu)} computed wrongly at step {dispute.step}."
    round.set_condition(WRONG_WORKER, True, "Dropped", message := f"{message} The job was set back to {back}.")
    round.event(WRONG_WORKER, message, warning=True)
    round.clear_condition(MISMATCH, "Decided")
    _start_anew(round, case, position, message)


def _go_on_undecided(round: Round, case: OpenDispute, cause: str) -> None:
    message = f"{_summary(round, case)} {cause} The job was set back to before either joined, with new workers."
    round.warn(MISMATCH, "Undecided", message)
    _start_anew(round, case, _before_both(round, case), message)


def _stop(round: Round, case: OpenDispute, reason: str, cause: str) -> Failure:
    kept = (
        "Checkpoints since the last passed audit are removed. Earlier ones may be wrong too, if a fault came and went."
    )
    message = f"{_summary(round, case)} {cause} {kept}"
    round.set_condition(MISMATCH, True, "Undecided", _summary(round, case))
    _make_void(round, case, _before_both(round, case), message)
    return Failure(reason, message)


def _start_anew(round: Round, case: OpenDispute, position: Position, message: str) -> None:
    status, ledger = round.status, round.ledger
    _make_void(round, case, position, message)
    for worker in round.active:
        round.retire(worker)
    number = status.membership.number
    status.membership = Membership(number=number + 1, interrupts=number)
    ledger.change = Change(reason="RolledBack", since=case.since, workers=status.replicas)
    ledger.furthest_step = ledger.failure_step = ledger.spike_step = 0
    round.decision.wake_in(0)


def _make_void(round: Round, case: OpenDispute, position: Position, message: str) -> None:
    ledger = round.ledger.audit
    assert ledger
    earlier = [rollback for rollback in ledger.rollbacks if rollback.position < position]
    ledger.rollbacks = [*earlier, Rollback(position=position, first_worker=round.ledger.next_worker)][-MAX_ROLLBACKS:]
    ledger.open = round.status.checkpoint_step = round.status.checkpoint_time = None
    history.mark(round, "audit", message, case.dispute.step)


def _before_both(round: Round, case: OpenDispute) -> Position:
    return min(case.dispute.passed, *(_untouched(round, case, suspect) for suspect in case.dispute.suspects))


def _untouched(round: Round, case: OpenDispute, suspect: AuditResult) -> Position:
    """Returns the last position that the suspect's hardware cannot have affected, even through an earlier worker."""
    node, ledger = case.nodes.get(suspect.worker), round.ledger.audit
    if suspect.fully_checked or not (node and ledger):
        return suspect.since
    unknown = _START if len(ledger.first_positions) >= MAX_NODES else suspect.since
    return min(suspect.since, ledger.first_positions.get(node, unknown))


def _summary(round: Round, case: OpenDispute) -> str:
    dispute = case.dispute
    one, other = (_named(round, case, suspect.worker, suspect.gpu) for suspect in dispute.suspects)
    what = {
        "node": f"got different bits for virtual node {dispute.virtual_node}",
        "state": "held different weights or optimizer state",
        "sample": "got different bits for the same examples",
    }
    return f"At step {dispute.step}, {one} and {other} {what[dispute.about]}."


def _named(round: Round, case: OpenDispute, worker: int, gpu: str | None) -> str:
    where = ", ".join(filter(None, [(node := case.nodes.get(worker)) and f"node {node}", gpu]))
    return f"{round.job.worker_name(worker)}{f' ({where})' if where else ''}"
