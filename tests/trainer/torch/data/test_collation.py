"""A batch's parts are the rows of what `collate_fn` makes of the whole batch, wherever it puts them."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import TensorDataset

import virtualflow.torch as vf
from virtualflow.backends.torch.data import packing
from virtualflow.core import codec
from virtualflow.core.errors import FatalError

# The longest text has as many tokens as the batch has rows, so shapes alone cannot tell the axes apart.
TEXTS = [(torch.arange(1, length + 1), length % 2) for length in (2, 6, 1, 4, 4, 3)]


def first_batch(data=TEXTS, virtual_nodes=4, **options):
    return next(iter(vf.DataLoader(data, 6, virtual_nodes=virtual_nodes, **options)))


def parts(batch):
    return [batch.part(node) for node in range(batch.virtual_nodes) if batch.rows_of(node)]


@pytest.mark.parametrize("axis", [0, 1])
def test_padding_follows_the_longest_row_of_the_whole_batch(axis):
    def collate(examples):
        tokens, labels = zip(*examples, strict=True)
        return {"tokens": pad_sequence(tokens, batch_first=not axis), "labels": list(labels), "task": "parity"}

    batch, plain = first_batch(collate_fn=collate), collate(TEXTS)
    assert [batch.rows_of(node) for node in range(4)] == [2, 2, 1, 1]
    assert torch.equal(torch.cat([part["tokens"] for part in parts(batch)], axis), plain["tokens"])
    assert [label for part in parts(batch) for label in part["labels"]] == plain["labels"]
    twice = batch.part(1, times=2)
    assert [(tensor.shape[axis], found) for tensor, found in batch.row_axes(twice)] == [(4, axis)]
    assert (twice["labels"], twice["task"]) == ([1, 0, 1, 0], "parity")


def test_mixup_mixes_rows_of_different_nodes_with_one_weight():
    @dataclasses.dataclass
    class Mixed:
        x: torch.Tensor
        weight: torch.Tensor

    def mixup(examples):
        x, weight = torch.stack(examples), torch.tensor(np.random.beta(1, 1))
        return Mixed(weight * x + (1 - weight) * x.flip(0), weight)

    x = torch.eye(6, dtype=torch.float64)
    batch = first_batch(list(x), virtual_nodes=6, collate_fn=mixup)
    [weight] = {float(part.weight) for part in parts(batch)}
    assert torch.allclose(torch.cat([part.x for part in parts(batch)]), weight * x + (1 - weight) * x.flip(0))
    assert [axis for _, axis in batch.row_axes(batch.part(0))] == [0, None]


def test_a_collate_fn_may_drop_examples():
    batch = first_batch([None, 1, 2, None, 4, 5], collate_fn=lambda some: torch.tensor([x for x in some if x]))
    assert batch.rows == 4 and [part.tolist() for part in parts(batch)] == [[1], [2], [4], [5]]


@pytest.mark.parametrize(
    "collate",
    [
        lambda examples: pack_sequence([x for x, _ in examples], enforce_sorted=False),
        lambda examples: (torch.cat([x for x, _ in examples]), torch.tensor([len(x) for x, _ in examples]).cumsum(0)),
        lambda examples: (torch.tensor([y for _, y in examples]), len(examples)),
    ],
    ids=["packed", "offsets", "count"],
)
def test_a_batch_that_cannot_be_cut_goes_whole_to_the_first_node(collate, caplog):
    with caplog.at_level(logging.WARNING):
        batch = first_batch(collate_fn=collate)
        [part] = parts(batch)
    assert [batch.rows_of(node) for node in range(4)] == [6, 0, 0, 0]
    assert torch.equal(part[0], collate(TEXTS)[0])
    assert "cannot be cut" in caplog.text
    with pytest.raises(FatalError, match="collate_per_node=True, collate_fn must return one row"):
        first_batch(collate_fn=collate, collate_per_node=True).part(0)


def test_nodes_are_collated_apart_on_request():
    batch = first_batch(collate_fn=lambda some: pad_sequence([x for x, _ in some], True), collate_per_node=True)
    assert [tuple(part.shape) for part in parts(batch)] == [(2, 6), (2, 4), (1, 4), (1, 3)]
    assert batch.whole().shape == (6, 6)


def test_items_that_are_whole_batches_are_cut_along_their_first_axis():
    [batch] = vf.DataLoader([{"x": np.arange(5), "names": list("abcde")}], batch_size=None, virtual_nodes=2)
    assert [(part["x"].tolist(), part["names"]) for part in parts(batch)] == [([0, 1, 2], [*"abc"]), ([3, 4], [*"de"])]


@pytest.mark.parametrize("data", [TensorDataset(torch.arange(6.0)), [(float(x),) for x in range(6)]])
def test_changing_a_part_changes_no_later_one(data):
    batch = first_batch(data)
    checksum = batch.checksum(1)
    batch.part(1)[0].zero_()
    assert batch.part(1)[0].tolist() == [2, 3] and batch.checksum(1) == checksum != batch.checksum(0)


def test_a_batch_stands_for_its_tensors():
    x, y = torch.rand(6, 2), torch.arange(6)
    batch = first_batch(TensorDataset(x, y))
    inputs, labels = batch
    assert torch.equal(inputs, x) and torch.equal(labels, y) and torch.equal(batch[1], y) and len(batch) == 2
    assert [tensor.dtype for tensor in batch.to(torch.float64).part(0)] == [torch.float64, torch.int64]
    assert torch.equal(torch.nn.functional.relu(first_batch(list(x))), x)
    assert dict(first_batch([{"y": label} for label in y]).items()).keys() == {"y"}


def test_a_change_that_the_nodes_would_miss_is_refused():
    batch = first_batch([{"x": torch.ones(2)}] * 6)
    with pytest.raises(FatalError, match="within the function"):
        batch["x"] = 0
    with pytest.raises(FatalError, match="within the function"):
        batch.pop("x")
    batch["x"].mul_(2)
    with pytest.raises(FatalError, match="within the function"):
        for _ in vf.epochs(1, state=[]):
            vf.backward(lambda part: part["x"].mean(), batch)


def test_examples_reach_a_peer_with_their_types():
    plain = {"ids": [1, 2], "huge": [2**70], "pair": ("a", 0.5, None, True), 3: [], "label": np.int32(1)}
    tensors = [torch.rand(2, 3).T.bfloat16(), torch.tensor(True), torch.empty(0, 4)]
    sent = codec.from_bytes(codec.to_bytes(packing.pack([plain, tensors])))
    got_plain, got_tensors = packing.unpack(sent)
    assert repr(got_plain) == repr(plain)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(got_tensors, tensors, strict=True))
    assert packing.pack([object()]) is None
