"""Keeping the result of an exchange, for a worker that did not take part in it or has missed its end."""

import copy

from virtualflow.core import summands
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.protocol.peer_messages import Exchanged
from virtualflow.core.task import Total

Result = Total | list[Tree]
"""What a `sum` or a `gather` returns."""


def copy_of(result: Result, executor: Executor) -> Result:
    """Returns a copy to keep. A script that owns its loop changes its sums in place, as when it clips gradients."""
    if isinstance(result, Total):
        return Total(summands.copy(executor.backend.tensors, result.sums), result.words)
    return copy.deepcopy(result)


def to_value(result: Result, executor: Executor) -> Tree:
    """Returns the result without its words, as arrays in host memory."""
    return executor.to_tree(result.sums) if isinstance(result, Total) else result


def to_message(result: Result, iteration: int, index: int, size: int, executor: Executor) -> Exchanged:
    """Returns the result of an iteration's exchange with this index, in a group of this size, as it is sent."""
    words = result.words if isinstance(result, Total) else None
    return Exchanged(iteration=iteration, index=index, size=size, value=to_value(result, executor), words=words)
