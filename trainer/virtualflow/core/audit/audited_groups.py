"""The groups that a task sees in an audited job, and in a tie-break."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from virtualflow.core import codec
from virtualflow.core.audit.turns import Turn
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.protocol.audit import Statement
from virtualflow.core.protocol.peer_messages import Evidence
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Total


class NotFinite(Interrupted):
    """A sum is not finite, so the step is run again under a full audit."""

    pass


def _of_arrays(result: Tree) -> str:
    """Returns a checksum of a result's arrays. Whatever else a gathered result holds may differ between workers."""
    return codec.checksum([leaf for _, leaf in codec.leaves(result) if isinstance(leaf, np.ndarray)])


class Watched(GroupWrapper):
    """A group that notes whether its sums are finite."""

    def __init__(self, group: Group, executor: Executor, must_be_finite: bool) -> None:
        super().__init__(group)
        self.is_finite = True
        self._executor, self._must_be_finite = executor, must_be_finite

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        total = self.inner.sum(compute, words, overlap)
        self.is_finite &= self._executor.is_finite(total.sums)
        if self._must_be_finite and not self.is_finite:
            raise NotFinite
        return total


class Checked(GroupWrapper):
    """A group whose members run some of each other's virtual nodes again after each exchange, and compare.

    Nothing overlaps its exchanges, so the weights stay as they are until the results have been compared.
    """

    def __init__(
        self,
        group: Group,
        turn: Turn,
        executor: Executor,
        hear_words: Callable[[list[list[int]]], None],
        compare: Callable[[Mapping[int, str], list[Tree]], list[Statement]],
    ) -> None:
        super().__init__(group)
        self.turn = turn
        self.statements: list[Statement] = []
        self._executor, self._hear_words, self._compare = executor, hear_words, compare
        self._results: list[Callable[[], Tree]] = []
        self._checksums: dict[int, str] = {}

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        noting = partial(self._noted, compute, self._executor.to_tree)
        total = self.inner.sum(noting, words)
        self._hear_words(total.words)
        self._check(noting, partial(self._executor.to_tree, total.sums))
        return total

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        noting = partial(self._noted, compute, lambda result: result)
        results = self.inner.gather(noting)
        self._check(noting, lambda: results)
        return results

    def _noted(self, compute: Callable[[int], Any], to_tree: Callable[[Any], Tree], node: int) -> Any:
        result = compute(node)
        if node in self.turn.own or node in self.turn.checked:
            self._checksums[node] = _of_arrays(to_tree(result))
        return result

    def _check(self, noting: Callable[[int], Any], result: Callable[[], Tree]) -> None:
        def check(node: int) -> None:
            noting(node)

        if self.turn.checked:
            self._executor.map(check, self.turn.checked)
        checksums, self._checksums = self._checksums, {}
        self.statements = self._compare(checksums, [earlier() for earlier in self._results])
        self._results.append(result)


class TieBreakGroup:
    """A group that runs only the virtual node in dispute, and takes its result for the sum. Nobody is chief."""

    size = 1
    rank = -1
    chief_rank = 0

    def __init__(self, evidence: Evidence, virtual_nodes: int, executor: Executor) -> None:
        self.checksum: str | None = None
        """The checksum of that node's result, in the exchange in dispute."""
        self._node = evidence.virtual_node or 0
        self.nodes = range(self._node, self._node + 1)
        self._earlier, self._virtual_nodes, self._executor = list(evidence.exchanges), virtual_nodes, executor

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        if self._earlier:
            return Total(self._executor.from_tree(self._earlier.pop(0)), [list(words)])
        sums = compute(self._node)
        self.checksum = self.checksum or _of_arrays(self._executor.to_tree(sums))
        return Total(sums, [list(words)])

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        if self._earlier:
            return list(self._earlier.pop(0))
        results = self._executor.map(compute, range(self._virtual_nodes))
        self.checksum = self.checksum or _of_arrays(results[self._node])
        return results
