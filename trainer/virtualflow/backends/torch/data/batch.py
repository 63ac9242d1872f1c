"""One global batch, as `vf.DataLoader` yields it."""

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from virtualflow.core.audit.data_checksum import node_checksum
from virtualflow.core.mapping.mapping import node_examples


class Batch:
    """A global batch, whose rows are loaded only for the virtual nodes that ask for them."""

    def __init__(self, rows: int, virtual_nodes: int, load: Callable[[range], Any], agreement: int) -> None:
        self.rows = rows
        self.virtual_nodes = virtual_nodes
        self.agreement = agreement
        """A word that is equal on all workers whose data agree."""
        self._load = load

    def rows_of(self, node: int) -> int:
        return len(node_examples(self.rows, self.virtual_nodes, node))

    def part(self, node: int) -> Any:
        """Returns the collated rows of any virtual node that has some. The caller may change them."""
        return self._load(node_examples(self.rows, self.virtual_nodes, node))

    def row_axes(self, part: Any) -> list[tuple[Any, int | None]]:
        """Returns each tensor of a `part` with the axis that holds its rows, or None if all nodes have it whole."""
        return [(leaf, 0) for leaf in tree_leaves(part) if hasattr(leaf, "numpy")]

    def whole(self) -> Any:
        """Returns all rows, collated together."""
        return self._load(range(self.rows))

    def checksum(self, node: int) -> int:
        """Returns the checksum of a virtual node's rows, for the step's record."""
        leaves = tree_leaves(self.part(node)) if self.rows_of(node) else []
        return node_checksum((leaf.float().numpy() for leaf in leaves if hasattr(leaf, "numpy")), node)
