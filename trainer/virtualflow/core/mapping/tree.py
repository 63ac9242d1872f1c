"""A sum over virtual nodes whose order is fixed.

Float addition is not associative, so the order follows the virtual node index, never the worker. A block is a run of
2^k nodes that starts at a multiple of 2^k, cut off at the last node. Its sum is that of its two halves.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def blocks(nodes: range, virtual_nodes: int) -> list[range]:
    """Returns the fewest blocks that make up `nodes`: the partial sums that a worker can finish alone."""
    singles = ((range(node, node + 1), None) for node in nodes)
    return [block for block, _ in fold(singles, virtual_nodes, lambda left, right: None)]


def block_count(start: int, stop: int, virtual_nodes: int) -> int:
    """Returns `len(blocks(...))` without making them. They grow up to the most aligned point, and shrink after it."""
    level = (start ^ stop).bit_length() - 1
    middle = stop >> level << level
    if stop < virtual_nodes:
        return (middle - start).bit_count() + (stop - middle).bit_count()
    return 1 if middle - start == 1 << level else (middle - start).bit_count() + (stop > middle)


def fold(sums: Iterable[tuple[range, T]], virtual_nodes: int, add: Callable[[T, T], T]) -> list[tuple[range, T]]:
    """Adds up consecutive blocks' sums as far as the tree allows, holding O(log V) of them at a time."""
    stack: list[tuple[range, T]] = []
    for block, value in sums:
        while stack and _are_halves(stack[-1][0], block, virtual_nodes):
            left, left_value = stack.pop()
            block, value = range(left.start, block.stop), add(left_value, value)
        stack.append((block, value))
    return stack


def _are_halves(left: range, right: range, virtual_nodes: int) -> bool:
    size = len(left)
    return left.start % (2 * size) == 0 and right.stop == min(left.start + 2 * size, virtual_nodes)
