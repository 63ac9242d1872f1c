"""What a worker's end means for its job."""

import re
import signal
from dataclasses import dataclass, replace
from datetime import timedelta

from virtualflow_api.messages import PROTOCOL, Membership, Outcome, Verdict
from virtualflow_operator.reconcile import history, script_errors, staffing
from virtualflow_operator.reconcile.outcomes import read_outcome
from virtualflow_operator.reconcile.protocols import PROTOCOL_MISMATCH
from virtualflow_operator.reconcile.round import Round, is_finished, report_of
from virtualflow_operator.reconcile.view import Exit, Worker

PROGRESS_STEPS = 10
"""A job that gets this far beyond its last crash has made real progress."""
MAX_REGROUPS = 5
MAX_MESSAGE = 3000
REFUSED_SECONDS = 60
START_SECONDS = 1800
# When every worker falls silent at once, the operator may be the one that is cut off.
TOTAL_SILENCE_FACTOR = 4
OOM_KILLED = "OOMKilled"
TEXT_STYLE = re.compile(r"\x1b\[[\d;]*m")
"""Keras puts the main part of its errors in bold."""
MEMORY_AMNESTY = timedelta(hours=1)
"""Kills for lack of memory that are this far apart are not in a row: the job gets on, however much it leaks."""


@dataclass(frozen=True)
class Failure:
    """Why a worker or a job has failed. If it is `fatal`, another worker would fail in the same way."""

    reason: str
    message: str
    fatal: bool = False
    error: script_errors.Raised | None = None


def completion(round: Round) -> Outcome | None:
    """Returns the outcome of a worker that has completed the job, if there is one."""
    for worker in round.workers.values():
        outcome = read_outcome(worker.exit.message) if worker.exit and worker.exit.code == 0 else None
        if outcome and outcome.verdict == Verdict.COMPLETED:
            return outcome
    return None


def account(round: Round) -> Failure | None:
    """Retires the workers that have ended or are stuck, counting each crash once. Returns what fails the job."""
    ledger = round.ledger
    ledger.retired = [worker for worker in ledger.retired if worker in round.workers]
    if ledger.furthest_step >= ledger.failure_step + PROGRESS_STEPS:
        round.status.failures, ledger.replacements_from, ledger.next_incident = 0, None, 0
        ledger.repeated_error = None
        if len(round.members) >= round.size and not ledger.change:
            ledger.backoff_level = 0

    script_errors.note_members(round)
    silence = _silence_limit(round)
    crashes = []
    for worker in round.workers.values():
        if round.is_retired(worker):
            continue
        if round.has_answered(worker) and not worker.exit and worker.contact.lifeless_seconds > silence:
            round.retire(worker)
            if failure := _note_silence(round, worker, silence):
                crashes.append((worker, failure))
        elif failure := _explain(worker.exit) if worker.exit else _fault(round, worker):
            round.retire(worker)
            if not worker.disrupted:
                crashes.append((worker, failure))
        elif worker.exit:
            round.retire(worker)
    return _judge(round, crashes) if crashes else None


def _note_silence(round: Round, worker: Worker, seconds: int) -> Failure | None:
    """Records a silent worker. It counts as a crash only if it replaced a silent one and the job has not got on."""
    ledger, cause = round.ledger, f"has not answered for {seconds} s"
    if ledger.replacements_from is not None and worker.id >= ledger.replacements_from and not worker.disrupted:
        return Failure("WorkerSilent", f"{cause}, like the worker that it replaced.")
    if ledger.replacements_from is None:
        ledger.replacements_from, ledger.failure_step = ledger.next_worker, ledger.furthest_step
    round.event("WorkerSilent", message := f"{round.name(worker)} {cause}.", warning=True)
    history.mark(round, "crash", message, round.status.step)
    return None


def _judge(round: Round, crashes: list[tuple[Worker, Failure]]) -> Failure | None:
    """Counts crashes. Workers that ran together fail of one cause, so only a replacement's crash is a new incident."""
    status, ledger = round.status, round.ledger
    is_new = any(worker.id >= ledger.next_incident for worker, _ in crashes)
    refused = any(failure.fatal for _, failure in crashes)
    if is_new or refused:
        ledger.next_incident = ledger.next_worker
        staffing.hold_back(round, at_least=REFUSED_SECONDS if refused else 0)
    ledger.failure_step = ledger.furthest_step

    group = {member.name for member in status.workers}
    training = any(round.name(member) in group and not is_finished(member) for member in round.members)
    counted: list[tuple[Worker, Failure]] = []
    for worker, failure in crashes:
        status.last_failure = message = f"{round.name(worker)} {failure.message}"
        history.mark(round, "crash", message, status.step)
        round.decision.keep_output.append(worker.id)
        # A newcomer that cannot start is no reason to end a job that is training. Nor is an upgrade of the operator a
        # reason to end one that has trained: it goes on from its checkpoint once it is given a newer image.
        outdated = failure.reason == PROTOCOL_MISMATCH and status.membership.number > 0
        if not outdated and (not training or round.name(worker) in group):
            counted.append((worker, replace(failure, message=message)))
            if failure.fatal:
                continue
        elif failure.fatal:
            round.set_condition("WorkerRefused", True, failure.reason, message)
        # The whole traceback is in the status and the log, and is told once, if the job fails.
        round.event(failure.reason, script_errors.in_one_line(message) if failure.error else message, warning=True)
    if not counted:
        return None
    if fatal := next((failure for _, failure in counted if failure.fatal), None):
        return fatal
    status.failures = max(1, status.failures + is_new)
    return (
        _out_of_memory_too_often(round, counted)
        or _past_the_limit(round, counted[-1][1])
        or _repeated_mistake(round, counted)
    )


def _repeated_mistake(round: Round, crashes: list[tuple[Worker, Failure]]) -> Failure | None:
    if not script_errors.is_repeated(round, [(worker, failure.error) for worker, failure in crashes]):
        return None
    message = f"Every worker has failed at the same place, twice. Last, {crashes[-1][1].message}"
    return Failure("ScriptError", message)


def _out_of_memory_too_often(round: Round, crashes: list[tuple[Worker, Failure]]) -> Failure | None:
    """Counts such kills even with progress between them, since a leak or one large batch always allows some steps."""
    ledger = round.ledger
    kills = [f for worker, f in crashes if f.reason == OOM_KILLED and worker.id >= ledger.next_memory_kill]
    if not kills:
        return None
    in_a_row = ledger.last_memory_kill and round.now - ledger.last_memory_kill < MEMORY_AMNESTY
    ledger.memory_kills = ledger.memory_kills + 1 if in_a_row else 1
    ledger.last_memory_kill, ledger.next_memory_kill = round.timestamp, ledger.next_worker
    if ledger.memory_kills <= round.spec.backoff_limit:
        return None
    return Failure(
        OOM_KILLED,
        f"Workers ran out of memory {ledger.memory_kills} time(s) in a row, and backoffLimit is "
        f"{round.spec.backoff_limit}. Last, {kills[-1].message}",
    )


def _past_the_limit(round: Round, last: Failure) -> Failure | None:
    if round.status.failures <= round.spec.backoff_limit:
        return None
    return Failure(
        "BackoffLimitExceeded",
        f"Workers crashed {round.status.failures} times without progress, and backoffLimit is "
        f"{round.spec.backoff_limit}. Last, {last.message}",
    )


def _silence_limit(round: Round) -> int:
    holders = round.members + round.leavers
    precious = len(holders) > 1 or round.spec.checkpoint is None
    all_silent = bool(holders) and all(worker.contact.silent_seconds for worker in holders)
    return round.spec.silence_seconds * (TOTAL_SILENCE_FACTOR if all_silent and precious else 1)


def _fault(round: Round, worker: Worker) -> Failure | None:
    """Returns why a worker that still runs must be replaced, if it must."""
    deadline, report = round.spec.step_deadline_seconds, report_of(worker)
    if (protocol := worker.contact.other_protocol) is not None:
        message = f"speaks protocol {protocol}, and the operator {PROTOCOL}. Upgrade the older of the two."
        return Failure(PROTOCOL_MISMATCH, message, fatal=True)
    if not round.has_answered(worker) and worker.contact.silent_seconds > (limit := max(deadline, START_SECONDS)):
        return Failure("NoAnswer", f"did not answer within {limit} s. Call vf.init() before any long preparation.")
    if report.busy_seconds > deadline:
        return Failure("StepDeadlineExceeded", f"spent more than stepDeadlineSeconds ({deadline}) on one step.")
    if worker.contact.busy_seconds > deadline:
        message = f"held Python's lock for more than stepDeadlineSeconds ({deadline}), in one long call into C."
        return Failure("StepDeadlineExceeded", message)
    if round.ledger.regroups > MAX_REGROUPS and worker.id == _newest(round.status.membership):
        round.ledger.regroups = 0
        message = f"was dropped after {MAX_REGROUPS} groups in a row took no step. Check that workers reach each other."
        return Failure("PeersUnreachable", message)
    return None


def _newest(membership: Membership) -> int | None:
    """Returns the worker that is least likely to be all that holds the state. It may be a leaving one."""
    return max(peer.id for peer in membership.members + membership.leavers) if membership.members else None


def _explain(exit: Exit) -> Failure | None:
    """Returns the failure that an exit stands for, or None if the worker left in order or was lost with its node."""
    outcome = read_outcome(exit.message)
    if exit.reason == OOM_KILLED:
        return Failure(OOM_KILLED, "was OOMKilled. Raise its memory limit, or use more virtual nodes.")
    if outcome and outcome.verdict == Verdict.FATAL:
        return Failure(outcome.reason or "Fatal", f"stopped: {outcome.message[-MAX_MESSAGE:]}", fatal=True)
    if exit.code in (None, 128 + signal.SIGTERM) or (outcome and outcome.verdict == Verdict.LEFT):
        return None
    if exit.code == 0 and not outcome:
        message = "exited 0 without an outcome. The script must call vf.init(), and must not end with os._exit()."
        return Failure("NoOutcome", message, fatal=True)
    killed = {128 + number: f"was killed by {number.name}" for number in signal.Signals}
    how = killed.get(exit.code or 0, f"exited with code {exit.code}")
    text = outcome.message if outcome else exit.message
    plain = TEXT_STYLE.sub("", text)
    error = script_errors.read_error(plain) if exit.code in (1, 2) else None
    text = (script_errors.from_traceback_on(plain).rstrip() if error else text.strip())[-MAX_MESSAGE:]
    reason = (outcome and outcome.reason) or "WorkerCrashed"
    return Failure(reason, f"{how}:\n{text}" if text else f"{how}.", error=error)
