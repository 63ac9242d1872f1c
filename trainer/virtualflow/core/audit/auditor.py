"""Members that check each other's results, before any of them is used.

The body of a script's own loop runs only once, and may change the state at any time. So for such a loop, states are
compared before the iteration, and everything else happens within its exchanges, where a node can be run again.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NoReturn

from virtualflow.core import codec
from virtualflow.core.audit.audited_groups import Checked, NotFinite, Watched
from virtualflow.core.audit.epoch_vote import is_due, weights_mismatch
from virtualflow.core.audit.turns import turn_of
from virtualflow.core.call import Call
from virtualflow.core.codec import Tree
from virtualflow.core.errors import WEIGHTS_MISMATCH, FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.group.results import Result, copy_of, to_value
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol.audit import AuditTerms, Statement, find_dispute
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.peer_messages import CallState, Handshake
from virtualflow.core.task import Group, Interrupted, Task
from virtualflow_api.audit import Dispute
from virtualflow_api.messages import NOT_AUDITED, WorkerConfig

MOST_JOINS_KEPT = 4
ITERATIONS_TO_A_STEP = 3
"""A task may run iterations that do not train, but reaches a training step within this many."""

Advance = Callable[[Group], Iterations[None]]


class Disagreement(Interrupted):
    """An audit has found results that differ. It carries the results of the iteration's earlier exchanges."""

    def __init__(self, dispute: Dispute, exchanges: list[Tree], start: CallState | None) -> None:
        self.dispute = dispute
        self.exchanges = exchanges
        self.start = start
        """In a loop of the script's own, this is the state from before the iteration, if that has been kept."""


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
        self._trains = self._is_last_step = False
        self._earlier: list[Result] = []
        self._start: CallState | None = None
        self._is_all_checked = True
        """Whether all the nodes of the group's last step were checked, if that was a step of the script's own loop."""
        self._iterations_stayed = 0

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
        self._is_due = self._was_finite = self._is_all_checked = True
        self._iterations_stayed = 0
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
        self._trains = False
        if not (self._own_steps and call.trained_model is not None):
            return (yield from advance(group))
        self._trains = trains = call.task.trains_next
        self._is_last_step = call.progress.step + 1 == call.progress.total_steps
        self._fully_checked &= not trains or (self._steps == 1 and self._kinds.count(self.kind) > 1)
        if not (self._steps and isinstance(group, ConnectedGroup)):
            return (yield from advance(group))
        step = self._step if call.can_rewind else self._step_once
        try:
            yield from step(call, group, advance) if trains else advance(group)
        except FatalError as error:
            if error.reason == WEIGHTS_MISMATCH and call.can_rewind:
                self._earlier = []
                self.close(call, group)
            raise
        finally:
            self._earlier, self._start = [], None

    def note_result(self, result: Result) -> None:
        """Takes the result of each exchange of the script's own loop, in whichever group it was made."""
        if self._start:
            self._earlier.append(copy_of(result, self._executor))

    def around_rest(self, call: Call, group: Group) -> Group:
        """Returns the group for the rest of an iteration, given the one that has taken a broken group's place.

        That group's first audit is of the next step, for which it can keep what a tie-break needs. But a call's last
        step has no next one.
        """
        if not (self._trains and self._steps and isinstance(group, ConnectedGroup)):
            self._fully_checked &= not self._trains
            return group
        self._fully_checked &= self._steps == 1 and self._kinds.count(self.kind) > 1
        self._is_all_checked = self._steps == 1 or self._is_last_step
        return self._checked(call, group, whole=True) if self._is_all_checked else group

    def after_epoch(self, call: Call, group: ConnectedGroup) -> None:
        """Compares the members' states in a loop of the script's own, whether or not the job has audits."""
        task = call.task
        if is_due(task) and len(set(group.poll(int(task.state_checksum()[:11], 16)))) > 1:
            self.close(call, group)
            raise weights_mismatch(f"after step {call.progress.step}", "Code in the loop")

    def lets_members_leave(self) -> bool:
        """Is asked after each iteration of a superseded group. The script's own loop must first have a step checked."""
        self._iterations_stayed += 1
        return self._is_all_checked or self._iterations_stayed > ITERATIONS_TO_A_STEP

    def close(self, call: Call, group: Group) -> None:
        """Audits before a call ends or members leave, since a fault may have begun after the last audit."""
        if not (self._steps and call.trained_model is not None and isinstance(group, ConnectedGroup)):
            return
        if not call.can_rewind:
            self._compare(group, call.progress.step, {"state": call.task.state_checksum()})
            return
        task, gpus = call.task, self._executor.gpus()
        samples = [self._executor.on_device(device, partial(self.sample, task)) for device in range(len(gpus))]
        results = [(checksum, gpu) for (_, checksum), gpu in zip(samples, gpus, strict=True)]
        said = {"state": task.state_checksum(), "sample_data": samples[0][0], "samples": results}
        self._pass(call, self._compare(group, call.progress.step, said), range(len(gpus)))

    def sample(self, task: Task) -> tuple[str, str]:
        """Runs the task's sample, and returns the checksums of its data and of its results."""
        data, results = task.run_sample()
        return data, codec.checksum(list(map(self._executor.to_tree, results)))

    def _step(self, call: Call, group: ConnectedGroup, advance: Advance) -> Iterations[None]:
        is_whole = self._steps == 1

        def run(checks: bool, whole: bool, must_be_finite: bool) -> Iterations[bool]:
            checked, self._earlier = self._checked(call, group, whole) if checks else None, []
            yield from advance(seen := Watched(checked or group, self._executor, _rewind if must_be_finite else None))
            if checked:
                self._pass_nodes(call, checked)
            return seen.is_finite

        try:
            self._was_finite = yield from run(self._is_due_at(call), is_whole, self._was_finite and not is_whole)
        except NotFinite:
            # After this step, all results might be NaN alike.
            self._was_finite = yield from run(checks=True, whole=True, must_be_finite=False)
            if self._was_finite:
                self._warn_not_repeated(call)

    def _step_once(self, call: Call, group: ConnectedGroup, advance: Advance) -> Iterations[None]:
        step, steps_before = call.progress.step + 1, call.task.progress.step
        # No node can be run between iterations, so the last step before members leave takes the place of a sample.
        self._is_all_checked = whole = self._steps == 1 or group.superseded or self._is_last_step
        checked = None
        if whole or self._is_due_at(call):
            self._compare(group, step, {"state": call.task.state_checksum()})
            # A pair's third is a newcomer, which has to run the body from its start. A member is at the exchange.
            # A loss can leave a pair to finish the last step.
            self._start = call.save() if self._kinds.count(self.kind) == 2 or self._is_last_step else None
            checked = self._checked(call, group, whole)
        second_try = partial(self._checked, call, group, whole=True) if self._was_finite and not whole else None
        yield from advance(seen := Watched(checked or group, self._executor, second_try))
        if group.is_broken:
            return  # The group that has taken its place has begun its audits afresh.
        if checked and call.task.progress.step != steps_before:  # A body may skip its batch, and then proves nothing.
            self._pass_nodes(call, checked)
        self._was_finite = seen.is_finite
        if seen.has_tried_again and seen.is_finite:
            self._warn_not_repeated(call)

    def _is_due_at(self, call: Call) -> bool:
        return self._is_due or (call.progress.step + 1) % self._steps == 0

    def _warn_not_repeated(self, call: Call) -> None:
        self._reporter.warn(
            "ResultNotRepeated",
            f"Step {call.progress.step + 1} was not finite, but was when it was run again. So a worker has "
            "computed wrongly once, and it is not known which. The job goes on with the second result.",
        )

    def _checked(self, call: Call, group: ConnectedGroup, whole: bool) -> Checked:
        step, task, gpus = call.progress.step + 1, call.task, self._executor.gpus()
        turn = turn_of(group.rank, self._kinds, group.balancer.mapping, step // self._steps, whole)

        def gpu(node: int) -> str | None:
            return gpus[self._executor.device_of(node, group.nodes if node in group.nodes else turn.checked)]

        def compare(checksums: Mapping[int, str]) -> list[Statement]:
            nodes = {node: (checksum, gpu(node)) for node, checksum in checksums.items()}
            state = task.state_checksum() if call.can_rewind else None
            return self._compare(group, step, {"state": state, "nodes": nodes})

        def on_result(result: Result) -> None:
            if call.can_rewind:
                self._earlier.append(result)

        return Checked(group, turn, self._executor, task.refuse_other_data, compare, on_result)

    def _compare(self, group: ConnectedGroup, step: int, said: dict[str, Any]) -> list[Statement]:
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
            raise Disagreement(dispute, [to_value(each, self._executor) for each in self._earlier], self._start)
        return statements

    def _pass_nodes(self, call: Call, checked: Checked) -> None:
        if checked.statements:
            devices = {self._executor.device_of(node, checked.nodes) for node in checked.turn.own}
            self._pass(call, checked.statements, devices)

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


def _rewind() -> NoReturn:
    raise NotFinite
