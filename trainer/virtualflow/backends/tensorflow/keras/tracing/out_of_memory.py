"""The errors for a virtual node that does not fit its device's memory, with advice on what would fit."""

import math
from collections.abc import Callable

import tensorflow as tf

from virtualflow.core.data.source import Batch, Source
from virtualflow.core.errors import FatalError

UNDIVIDED = (
    "One virtual node takes the whole batch, which does not fit the device's memory. Replace the operation that the "
    "warning UndividedBatch names, pass whole_batch_loss=False to treat each node as a batch, or use a smaller batch."
)
ROUNDS = (
    "The step combines rows across virtual nodes, so a worker holds more than one node's tensors, and they do not fit "
    "the device's memory. Add workers, use a smaller batch, or pass whole_batch_loss=False to treat each node as a "
    "batch. Batch normalization combines rows if it is synchronized, or if a node has fewer than 16 rows: use fewer "
    "virtual nodes, or GroupNormalization or LayerNormalization."
)


def node_sample(source: Source, virtual_nodes: int) -> Batch:
    """Returns a sample of the data with as many rows as the fullest virtual node gets."""
    return Batch.whole(source.sample(math.ceil(source.batch_size / virtual_nodes)), 1)


def out_of_memory(
    error: tf.errors.ResourceExhaustedError,
    source: Source,
    virtual_nodes: int,
    dry_run: Callable[[Batch], None] = lambda batch: None,
) -> FatalError:
    """Returns an error that says how many virtual nodes would fit. It doubles them until a dry run succeeds."""
    size, enough = source.batch_size, virtual_nodes
    cure = "Even one example does not. Cut the model over several devices with vf.fit(stages=...), or use a larger one."
    while enough < size:
        enough = min(size, 2 * enough)
        try:
            dry_run(node_sample(source, enough))
        except tf.errors.ResourceExhaustedError:
            continue
        cure = f"Try {enough} virtual nodes in place of {virtual_nodes}; the global batch stays {size}."
        break
    rows = math.ceil(size / virtual_nodes)
    return explained(error, f"A virtual node of {rows} example(s) does not fit the device's memory. {cure}")


def explained(error: tf.errors.ResourceExhaustedError, message: str) -> FatalError:
    said = next((line for line in error.message.splitlines() if "alloc" in line.lower()), error.message)
    return FatalError(f"{message} TensorFlow said: {said.strip()[-300:]}", "OutOfMemory")
