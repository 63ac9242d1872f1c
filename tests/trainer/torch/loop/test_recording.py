"""The record of a loop's steps has what plain PyTorch computes, and a standby's dry run changes nothing."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import VIRTUAL_NODES, Worker, saved_parts
from virtualflow.backends.torch.internals.foreach import norms_of
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.loop.recording import _sampled_norm
from virtualflow.core import codec, runtime
from virtualflow.core.audit.inspection import Inspector

TOKENS = torch.arange(16) % 10


class Model(nn.Module):
    """It has a sparse gradient, one whose norm is estimated, a parameter that gets none, buffers and dropout."""

    def __init__(self, noisy=False):
        super().__init__()
        self.table, self.large, self.unused = nn.Embedding(10, 400, sparse=True), nn.Linear(400, 400), nn.Linear(1, 1)
        self.noise = nn.Sequential(nn.BatchNorm1d(400), nn.Dropout()) if noisy else nn.Identity()

    def forward(self, tokens):
        return self.noise(self.large(self.table(tokens))).square().mean()


def set_up(noisy=False):
    model = Model(noisy)
    return model, torch.optim.SGD(model.parameters(), 0.1), vf.DataLoader(TOKENS, 8, virtual_nodes=VIRTUAL_NODES)


def test_a_record_has_the_whole_batchs_loss_and_its_unscaled_gradient_norm_before_clipping():
    def script():
        (model, optimizer, loader), scaler, expected = set_up(), torch.amp.GradScaler("cpu"), []
        for _ in vf.epochs(2, state=[model, optimizer, scaler]):
            for batch in loader:
                optimizer.zero_grad()
                plain = copy.deepcopy(model)
                (loss := plain(batch.whole())).backward()
                gradients = [each.grad.to_dense() for each in plain.parameters() if each.grad is not None]
                expected.append((loss.item(), torch.nn.utils.get_total_norm(gradients).item()))
                del plain, gradients
                vf.backward(model, batch, scaler)
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.large.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
        return expected

    worker = Worker()(script)
    records, watched = worker.tasks[0].take_step_records(), worker.tasks[0].watched

    assert [each.step for each in records] == [1, 2, 3, 4]
    assert [each.loss for each in records] == pytest.approx([loss for loss, _ in worker.returned], 1e-5)
    assert [each.gradient_norm for each in records] == pytest.approx([norm for _, norm in worker.returned], 0.05)
    assert records[0].data == records[2].data != records[1].data and len({each.result for each in records}) == 4
    changed = [name for name, a, b in zip(watched, records[0].variables, records[3].variables, strict=True) if a != b]
    assert changed == ["model.table.weight", "model.large.weight", "model.large.bias"]


def test_a_dry_run_computes_one_node_as_the_step_did_and_changes_nothing(capsys):
    def script():
        model, optimizer, loader = set_up(noisy=True)

        def loss_of(tokens):
            print(len(tokens), torch.is_autocast_enabled("cpu"))
            return model(tokens)

        for _ in vf.epochs(1, state=[model, optimizer]):
            for batch in loader:
                with torch.autocast("cpu"):
                    vf.backward(loss_of, batch)
            capsys.readouterr()
            changes_nothing(current.running.task)

    def changes_nothing(task):
        before = codec.checksum(saved_parts(task))
        task.dry_run()
        assert codec.checksum(saved_parts(task)) == before

    Worker()(script)
    assert capsys.readouterr().out == "4 True\n"


def test_one_call_gives_the_norms_of_tensors_of_different_types():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(2, 2, dtype=torch.float64), torch.zeros(0)]
    assert list(map(float, norms_of(tensors))) == [5, 2, 0]


@pytest.mark.parametrize("shape", [(576, 576), (1000, 147), (2048, 1024)])
def test_a_large_gradients_norm_is_estimated_from_all_over_it(shape):
    random = torch.Generator().manual_seed(0)
    rows, columns = (torch.linspace(0, 1, length) for length in shape)
    gradient = torch.randn(shape, generator=random) * rows[:, None] * columns
    torch.testing.assert_close(_sampled_norm(gradient), gradient.norm(), rtol=0.05, atol=0)


@pytest.mark.parametrize("accumulates", [True, False])
def test_the_status_the_record_and_a_replay_cover_all_calls_of_a_step(accumulates, monkeypatch, tmp_path):
    inspector = Inspector(VIRTUAL_NODES, tmp_path)
    monkeypatch.setattr(type(runtime.current()), "inspector", inspector)

    def script():
        (model, optimizer, loader), losses = set_up(), []
        batches = list(loader)
        for _ in vf.epochs(1, state=[model, optimizer]):
            for batch in batches:
                losses.append(vf.backward(model, batch).item())
                if not accumulates:
                    optimizer.step()
        gradients = [each.grad.to_dense() for each in model.parameters() if each.grad is not None]
        return sum(losses) if accumulates else losses[-1], torch.nn.utils.get_total_norm(gradients).item()

    worker = Worker()(script)
    task, found = worker.tasks[0], inspector.findings()
    (record,), (loss, norm) = task.take_step_records(), worker.returned

    assert [task.position.metrics["loss"], record.loss, found["batch"].loss] == pytest.approx([loss] * 3)
    assert np.mean([node.loss for node in found["virtual_nodes"]]) == pytest.approx(loss)
    if accumulates:
        assert [record.gradient_norm, found["batch"].gradient_norm] == pytest.approx([norm, norm], 0.05)
    assert task.position.examples == 16
    assert [node.examples for node in found["virtual_nodes"]] == [
        [0, 1, 2, 3, 8, 9, 10, 11],
        [4, 5, 6, 7, 12, 13, 14, 15],
    ]
    assert np.load(tmp_path / "batch-2.npz")["examples"].tolist() == list(range(8, 16))
