"""What members tell each other in an audit, and whether they agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import Field

from virtualflow.core.protocol.message import Message
from virtualflow_api.audit import AuditResult, Dispute

Result = tuple[str, str | None]
"""A checksum, and the GPU that computed it."""


class AuditTerms(Message):
    """How often a member wants to audit, as it says in its handshake."""

    steps: int
    kind: str
    """This is equal for members that should compute the same bits."""


class Statement(Message):
    """What one member has computed in an audit, as checksums."""

    worker: int
    kind: str
    since: list[int]
    passed: list[int]
    """The position at which each of the worker's devices had last been checked before this audit."""
    fully_checked: bool
    state: str | None = None
    nodes: dict[int, Result] = Field(default_factory=dict)
    """The results of its own nodes that are being checked, and of those that it checks."""
    sample_data: str = ""
    samples: list[Result] = Field(default_factory=list)

    def result(self, checksum: str, gpu: str | None) -> AuditResult:
        since = self.passed if self.fully_checked else self.since
        return AuditResult(
            worker=self.worker, checksum=checksum, gpu=gpu, since=since, fully_checked=self.fully_checked
        )


def find_dispute(statements: Sequence[Statement], step: int) -> Dispute | None:
    """Returns what members disagree on, if anything. All read the same statements, so all get the same answer."""
    for alike in _grouped(statements, lambda statement: statement.kind):
        # States come first, since nodes that read different weights differ too.
        if len(alike) > 1 and (found := _of_states(alike) or _of_nodes(alike) or _of_samples(alike)):
            suspects = {result.worker for result in found["suspects"]}
            third = next((each.worker for each in alike if each.worker not in suspects), None)
            return Dispute(step=step, third=third, kind=alike[0].kind, passed=min(s.passed for s in alike), **found)
    return None


def _of_states(alike: list[Statement]) -> dict[str, Any] | None:
    results = [each.result(each.state, None) for each in alike if each.state]
    if not (suspects := _odd_and_usual(results)):
        return None
    usual = suspects[1].checksum
    has_majority = 2 * sum(result.checksum == usual for result in results) > len(results)
    return {"about": "state", "suspects": suspects, "majority": usual if has_majority else None}


def _of_nodes(alike: list[Statement]) -> dict[str, Any] | None:
    computed = [(node, each, result) for each in alike for node, result in each.nodes.items()]
    for pair in _grouped(sorted(computed, key=lambda entry: entry[0]), lambda entry: entry[0]):
        if len({checksum for *_, (checksum, _) in pair}) > 1:
            suspects = [each.result(*result) for _, each, result in pair]
            return {"about": "node", "virtual_node": pair[0][0], "suspects": suspects}
    return None


def _of_samples(alike: list[Statement]) -> dict[str, Any] | None:
    for same_data in _grouped(alike, lambda statement: statement.sample_data):
        results = [each.result(*sample) for each in same_data for sample in each.samples]
        if suspects := _odd_and_usual(results):
            return {"about": "sample", "suspects": suspects}
    return None


def _odd_and_usual(results: list[AuditResult]) -> list[AuditResult] | None:
    """Returns the rarest result, and the commonest of another worker that is not the same."""
    counts = Counter(result.checksum for result in results)
    ranked = sorted(results, key=lambda result: counts[result.checksum])
    for odd in ranked if len(counts) > 1 else ():
        if others := [each for each in ranked if each.worker != odd.worker and each.checksum != odd.checksum]:
            return [odd, others[-1]]
    return None


def _grouped(items: Iterable[Any], key: Callable[[Any], object]) -> Iterable[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()
