"""Limits on what a step asks of the GPU. These are counts of calls, which no machine's speed changes."""

import pytest

from benchmarks.gpu_counts import count, observe
from benchmarks.shapes import SHAPES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("libraries")]


def test_a_virtual_node_is_one_graph_and_the_host_waits_only_for_the_logs():
    theirs, ours = count("tiny", "model.fit"), count("tiny", "V=8")
    assert ours["launches"] == 8 + 7 + theirs["launches"]  # The nodes, their additions and the update.
    assert ours["uploads"] == 1
    assert ours["host waits"] == 2 <= theirs["host waits"]


@pytest.mark.parametrize("workload", ["cnn", "transformer"])
def test_the_hosts_waits_do_not_grow_with_virtual_nodes_gpus_or_variables(workload):
    counts = count(workload, "V=8, 4 GPUs")
    assert counts["host waits"] == 2 and counts["uploads"] == 4


def test_two_workers_exchange_three_million_weights_in_few_calls():
    counts = count("mlp-3m", "V=8, 2 workers")
    assert 0 < counts["NCCL calls"] <= 4 and counts["host waits"] <= 6


def test_gradients_leave_while_the_backward_pass_still_launches_kernels():
    order = observe("mlp-25m", "V=2, 2 workers", order=True)["order"]
    assert [kind for kind, _ in order] == ["launch", "send", "launch", "send", "launch", "send", "launch"]
    *early, last = (size for kind, size in order if kind == "send")
    assert sum(early) > 1.5 * last


def test_sgd_copies_an_embeddings_rows_and_not_its_table():
    counts, shape = count("embedding-sgd", "V=8"), SHAPES["embedding-sgd"]
    rows_bytes = shape.batch_size * shape.example[0] * 64 * 4
    assert counts["bytes copied"] < 3.2 * rows_bytes  # Once for each level of the tree.
    assert counts["host waits"] <= 4
