"""The arguments of a virtual node's function: its place in the step, followed by its rows of the batch."""

from typing import Any

import numpy as np

from virtualflow.backends.tensorflow.step.batch import joined
from virtualflow.core.data.source import Batch
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream


def node_inputs(batch: Batch, stream: Stream, virtual_nodes: int, node: int, divided: bool = True) -> list[Any] | None:
    """Returns a node's arguments, or None if it has no rows. Unless `divided`, the first node has all the rows."""
    rows = len(node_examples(batch.rows, virtual_nodes, node))
    if not rows:
        return None
    leaves = batch.node(node)  # The job's record of the data takes each node's rows from the worker that has the node.
    if not divided:
        if node:
            return None
        rows, leaves = batch.rows, joined([leaves, *map(batch.node, range(1, min(virtual_nodes, batch.rows)))])
    return [np.array(node_place(stream, node, rows, batch.rows), np.int64), *leaves]


def sample_inputs(sample: Batch) -> list[Any]:
    """Returns the arguments with which one node runs a whole sample, or an empty list if that has no rows."""
    return node_inputs(sample, Stream(()), 1, 0) or []


def node_place(stream: Stream, node: int, rows: int, batch_rows: int) -> tuple[int, ...]:
    """Returns a node's random key, its count of rows, the batch's count of rows and the node's index."""
    return *stream.at(node).key(), rows, batch_rows, node
