"""The groups that a task sees in an audited job, and in a tie-break."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from virtualflow.core import codec
from virtualflow.core.audit.turns import Turn
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.results import Result
from virtualflow.core.protocol.audit import Statement
from virtualflow.core.protocol.peer_messages import Evidence
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Total

Run = Callable[[], str]
"""Runs a virtual node for the exchange under way, and returns the checksum of its result."""


class NotFinite(Interrupted):
    """A sum is not finite, so the step is run again under a full audit."""


def _of_arrays(result: Tree) -> str:
    """Returns a checksum of a result's arrays. Whatever else a gathered result holds may differ between workers."""
    return codec.checksum([leaf for _, leaf in codec.leaves(result) if isinstance(leaf, np.ndarray)])


class Watched(GroupWrapper):
    """A group that notes whether its sums are finite.

    If there is a `second_try`, the first sum that is not finite is made again in the group that it returns, and so are
    the later ones. It may raise `NotFinite` instead.
    """

    def __init__(self, group: Group, executor: Executor, second_try: Callable[[], Group] | None) -> None:
        super().__init__(group)
        self.is_finite = True
        self.has_tried_again = False
        self._executor, self._second_try = executor, second_try

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        total = self.inner.sum(compute, words, overlap)
        is_finite = self._executor.is_finite(total.sums)
        if self._second_try and not (is_finite or self.has_tried_again):
            self.inner, self.has_tried_again = self._second_try(), True
            return self.sum(compute, words, overlap)
        self.is_finite &= is_finite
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
        compare: Callable[[Mapping[int, str]], list[Statement]],
        on_result: Callable[[Result], None],
    ) -> None:
        super().__init__(group)
        self.turn = turn
        self.statements: list[Statement] = []
        self._executor, self._hear_words, self._compare = executor, hear_words, compare
        self._on_result = on_result
        self._checksums: dict[int, str] = {}

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        noting = partial(self._noted, compute, self._executor.to_tree)
        total = self.inner.sum(noting, words)
        self._hear_words(total.words)
        self._check(noting)
        self._on_result(total)
        return total

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        noting = partial(self._noted, compute, lambda result: result)
        results = self.inner.gather(noting)
        self._check(noting)
        self._on_result(results)
        return results

    def _noted(self, compute: Callable[[int], Any], to_tree: Callable[[Any], Tree], node: int) -> Any:
        result = compute(node)
        if node in self.turn.own or node in self.turn.checked:
            self._checksums[node] = _of_arrays(to_tree(result))
        return result

    def _check(self, noting: Callable[[int], Any]) -> None:
        def check(node: int) -> None:
            noting(node)

        if self.turn.checked:
            self._executor.map(check, self.turn.checked)
        checksums, self._checksums = self._checksums, {}
        self.statements = self._compare(checksums)


class TieBreakGroup:
    """A group that runs only the virtual node in dispute, and takes its result for the sum. Nobody is chief.

    At the exchange in dispute, or else at the first sum, `on_dispute` gets the means to run that node.
    """

    size = 1
    rank = -1
    chief_rank = 0

    def __init__(
        self, evidence: Evidence, virtual_nodes: int, executor: Executor, on_dispute: Callable[[Run], None] | None
    ) -> None:
        self.checksum: str | None = None
        """The checksum of that node's result, in the exchange in dispute."""
        self._node = evidence.virtual_node or 0
        self.nodes = range(self._node, self._node + 1)
        self._earlier, self._virtual_nodes, self._executor = list(evidence.exchanges), virtual_nodes, executor
        self._on_dispute, self._is_about_node = on_dispute, evidence.virtual_node is not None

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        if self._earlier:
            return Total(self._executor.from_tree(self._earlier.pop(0)), [list(words)])
        self._tell(lambda: _of_arrays(self._executor.to_tree(compute(self._node))))
        sums = compute(self._node)
        self.checksum = self.checksum or _of_arrays(self._executor.to_tree(sums))
        return Total(sums, [list(words)])

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        if self._earlier:
            return list(self._earlier.pop(0))
        if self._is_about_node:
            self._tell(lambda: _of_arrays(compute(self._node)))
        results = self._executor.map(compute, range(self._virtual_nodes))
        self.checksum = self.checksum or _of_arrays(results[self._node])
        return results

    def _tell(self, run: Run) -> None:
        on_dispute, self._on_dispute = self._on_dispute, None
        if on_dispute:
            on_dispute(run)
