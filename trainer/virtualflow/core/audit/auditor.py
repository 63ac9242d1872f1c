"""Members that check each other's results, before any of them is used."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from virtualflow.core import codec
from virtualflow.core.audit.audited_groups import Checked, NotFinite, Watched
from virtualflow.core.audit.turns import turn_of
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.errors import WEIGHTS_MISMATCH, FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol.audit import AuditTerms, Statement, find_dispute
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow.core.task import Group, Interrupted, Task
from virtualflow_api.audit import Dispute
from virtualflow_api.messages import NOT_AUDITED, WorkerConfig

MOST_JOINS_KEPT = 4

Advance = Callable[[Group], Iterations[None]]


class Disagreement(Interrupted):
    """An audit has found results that differ. It carries the results of the iteration's earlier exchanges."""

    def __init__(self, dispute: Dispute, exchanges: list[Tree]) -> None:
        self.dispute = dispute
        self.exchanges = exchanges


class Auditor:
    """Runs a job's audits, and does nothing in a job without any. All members must make the same calls on it."""

    def __init__(self, config: WorkerConfig, executor: Executor, journal: Journal, reporter: Reporter) -> None:
        self._me, self._own_steps = config.id, config.audit_steps
        self._executor = executor
        self._journal, self._reporter = journal, reporter
        self._steps = 0
        """The present group's interval, or 0 if it does not audit."""
        self._kinds: list[str] = []
        self._is_due = self._was_finite = True
        self._since: list[int] | None = None
        self._passed: dict[int, list[int]] = {}
        """The position of the last audit that each device has passed."""
        self._fully_checked = True
        self._joins: list[list[int]] = []
        self._all_passed: list[int] | None = None
        self._next_passed: list[int] | None = None
        """The position of the oldest audit since which some device has not been checked."""

    @property
    def terms(self) -> AuditTerms | None:
        return AuditTerms(steps=self._own_steps, kind=self.kind) if self._own_steps else None

    @cached_property
    def kind(self) -> str:
        return codec.checksum([self._executor.backend.numerics(), self._executor.backend.likeness()])

    def pins(self) -> list[list[int]]:
        """Returns the positions that the job may have to go back to. Any thread may call this."""
        return [*self._joins, *filter(None, (self._all_passed, self._next_passed))]

    def enter(self, call: Call, handshakes: Mapping[int, Handshake]) -> None:
        """Is called when a new group has formed, to agree on how often it audits."""
        if not self._own_steps:
            return
        terms = [handshake.audit for handshake in handshakes.values()]
        self._kinds = [each.kind if each else "" for each in terms]
        self._steps = min(each.steps if each else 0 for each in terms)
        self._is_due, self._was_finite = True, True
        self._since = self._since or self._position(call)
        self._note_joins([*self._joins, self._position(call)])
        self._reporter.update(since=self._since)
        if self._steps and self._kinds.count(self.kind) > 1:
            return self._reporter.withdraw(NOT_AUDITED)
        cause = "no other member computes the same bits" if self._steps else "a member does not take part in audits"
        cause = cause if len(terms) > 1 else "it is alone. Give the job at least 2 replicas"
        self._reporter.warn(NOT_AUDITED, f"Nobody checks worker {self._me}, because {cause}.")

    def iteration(self, call: Call, group: Group, advance: Advance) -> Iterations[None]:
        """Has `advance` run the iteration, and raises `Disagreement` if that must not count."""
        if not (self._own_steps and call.trained_model is not None):
            return (yield from advance(group))
        trains = call.task.trains_next
        self._fully_checked &= not trains or (self._steps == 1 and self._kinds.count(self.kind) > 1)
        if not (self._steps and isinstance(group, ConnectedGroup)):
            return (yield from advance(group))
        try:
            yield from self._step(call, group, advance) if trains else advance(group)
        except FatalError as error:
            if error.reason == WEIGHTS_MISMATCH:
                self.close(call, group)
            raise

    def close(self, call: Call, group: Group) -> None:
        """Audits before a call ends or members leave, since a fault may have begun after the last audit."""
        if not (self._steps and call.trained_model is not None and isinstance(group, ConnectedGroup)):
            return
        task, gpus = call.task, self._executor.gpus()
        samples = [self._executor.on_device(device, partial(self.sample, task)) for device in range(len(gpus))]
        results = [(checksum, gpu) for (_, checksum), gpu in zip(samples, gpus, strict=True)]
        said = {"state": task.state_checksum(), "sample_data": samples[0][0], "samples": results}
        self._pass(call, self._compare(group, call.progress.step, said, []), range(len(gpus)))

    def sample(self, task: Task) -> tuple[str, str]:
        """Runs the task's sample, and returns the checksums of its data and of its results."""
        data, results = task.run_sample()
        return data, codec.checksum(list(map(self._executor.to_tree, results)))

    def _step(self, call: Call, group: ConnectedGroup, advance: Advance) -> Iterations[None]:
        is_whole = self._steps == 1

        def run(checks: bool, whole: bool, must_be_finite: bool) -> Iterations[bool]:
            checked = self._checked(call, group, whole) if checks else None
            yield from advance(seen := Watched(checked or group, self._executor, must_be_finite))
            if checked:
                devices = {self._executor.device_of(node, group.nodes) for node in checked.turn.own}
                self._pass(call, checked.statements, devices)
            return seen.is_finite

        is_due = self._is_due or (call.progress.step + 1) % self._steps == 0
        try:
            self._was_finite = yield from run(is_due, is_whole, self._was_finite and not is_whole)
        except NotFinite:
            # After this step, all results might be NaN alike.
            is_finite = yield from run(checks=True, whole=True, must_be_finite=False)
            if is_finite:
                self._reporter.warn(
                    "ResultNotRepeated",
                    f"Step {call.progress.step + 1} was not finite, but was when it was run again. So a worker has "
                    "computed wrongly once, and it is not known which. The job goes on with the second result.",
                )
            self._was_finite = is_finite

    def _checked(self, call: Call, group: ConnectedGroup, whole: bool) -> Checked:
        step, task, gpus = call.progress.step + 1, call.task, self._executor.gpus()
        turn = turn_of(group.rank, self._kinds, group.balancer.mapping, step // self._steps, whole)

        def gpu(node: int) -> str | None:
            return gpus[self._executor.device_of(node, group.nodes if node in group.nodes else turn.checked)]

        def compare(checksums: Mapping[int, str], earlier: list[Tree]) -> list[Statement]:
            nodes = {node: (checksum, gpu(node)) for node, checksum in checksums.items()}
            return self._compare(group, step, {"state": task.state_checksum(), "nodes": nodes}, earlier)

        return Checked(group, turn, self._executor, task.refuse_other_data, compare)

    def _compare(self, group: ConnectedGroup, step: int, said: dict[str, Any], earlier: list[Tree]) -> list[Statement]:
        assert self._since
        used = {self._executor.device_of(node, group.nodes) for node in group.nodes}
        ours = Statement(
            worker=self._me,
            kind=self.kind,
            since=self._since,
            passed=min(self._passed.get(device, self._since) for device in used),
            fully_checked=self._fully_checked,
            **said,
        )
        statements = list(map(Statement.model_validate, group.share(ours.to_tree())))
        if dispute := find_dispute(statements, step):
            raise Disagreement(dispute, earlier)
        return statements

    def _pass(self, call: Call, statements: list[Statement], devices: Iterable[int]) -> None:
        position = self._position(call)
        self._passed |= dict.fromkeys(devices, position)
        self._is_due = False
        self._note_joins([each.since for each in statements])
        self._all_passed = min((each.passed for each in statements if self._kinds.count(each.kind) > 1), default=None)
        if not self._next_passed or self._next_passed <= (self._all_passed or position):
            self._next_passed = position

    def _note_joins(self, positions: list[list[int]]) -> None:
        self._joins = [list(each) for each in sorted(set(map(tuple, positions)))[-MOST_JOINS_KEPT:]]

    def _position(self, call: Call) -> list[int]:
        return [self._journal.generation, call.index, call.iteration]
