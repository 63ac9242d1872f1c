"""Each kind of state comes out of the codec as it went in, and an exported model loads."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import DATA, Worker, saved_parts
from virtualflow.backends.torch.export import export_weights
from virtualflow.backends.torch.state import arrays
from virtualflow.core import codec
from virtualflow.core.checkpoint.weights import are_finite


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(True),
        lambda: torch.empty(0, 3),
        lambda: torch.randn(()).bfloat16(),
        lambda: torch.randn(3, 2).to(torch.float8_e4m3fn),
        lambda: torch.randn(2, dtype=torch.complex64).conj(),
        lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        lambda: torch.randn(3, 2).T,
    ],
)
def test_a_tensor_keeps_its_type_bits_and_order_in_memory(make):
    tensor = make()
    back = arrays.from_tree(codec.from_bytes(codec.to_bytes(arrays.to_tree(tensor))))
    assert (back.dtype, back.shape, back.stride()) == (tensor.dtype, tensor.shape, tensor.stride())
    assert arrays.checksum(back) == arrays.checksum(tensor) and back.tolist() == tensor.tolist()


def test_a_sparse_gradient_keeps_its_repeated_rows():
    tensor = torch.sparse_coo_tensor([[1, 1]], [[1.0], [2.0]], (3, 1), check_invariants=True)
    back = arrays.from_tree(arrays.to_tree(tensor))
    assert not back.is_coalesced() and back.to_dense().tolist() == [[0], [3], [0]]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.second.weight = self.first.weight
        self.table = nn.Parameter(torch.randn(1 << 16), requires_grad=False)
        self.average = nn.Parameter(torch.zeros(1 << 16), requires_grad=False)
        self.register_buffer("cache", torch.ones(1).expand(3), persistent=False)
        self.seen = []

    def forward(self, x):
        return self.second(self.norm(self.first(x.bfloat16())) * self.cache) * self.table[0]


class MasterCopy(torch.optim.Optimizer):
    """Keeps float32 state for bfloat16 weights, and a count outside its state dict."""

    steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=0.01 / self.steps))


def mixed_state():
    model, head = Tied().bfloat16(), nn.Linear(3, 1)
    optimizer, of_head = MasterCopy(model.parameters(), {}), torch.optim.SGD(head.parameters(), 0.1, 0.9)
    scaler, generator = torch.amp.GradScaler("cpu", growth_interval=2), torch.Generator()
    history, counts = vf.track([]), torch.zeros(2)
    first_count = counts[0]
    loader = vf.DataLoader(DATA, batch_size=7)
    for _ in vf.epochs(2, [torch.compile(model), {"head": head}, optimizer, scaler, generator, counts, None, loader]):
        for batch in loader:
            model.zero_grad()
            loss = vf.backward(lambda rows: head(model(rows[0]).float()).square().mean() / 1e5, batch, scaler)
            optimizer.step()
            scaler.step(of_head)
            scaler.update()
            model.average.data += 1
            model.seen.append(torch.rand((), generator=generator).item())
            history.append(loss.item())
            counts += 1
    mixed_state.modules = model, head
    return vf.digest(model, head), scaler.get_scale(), model.seen, history, first_count.item()


@pytest.fixture(scope="module")
def job():
    return Worker()(mixed_state)


def test_every_kind_of_state_reaches_a_newcomer(job):
    assert job.returned[1] == 4 * 65536 and job.returned[4] == 4
    for target in (0, 2), (0, 6), (1, 0):
        assert Worker(job, (0, 0), target)(mixed_state).returned == job.returned


def test_only_a_weight_that_keeps_its_value_is_frozen(job):
    tensors = job.tasks[0].weights.save()["tensors"]
    assert [name for name, tree in tensors.items() if codec.frozen_in(tree)] == [n for n in tensors if "table" in n]


def test_a_snapshot_outlasts_a_write_to_a_frozen_weight():
    def script():
        model = Tied()
        for _ in vf.epochs(1, model):
            pass
        return model

    worker = Worker()(script)
    snapshot, before = worker.tasks[0].weights.save(), worker.returned.table.clone()
    worker.returned.table.data.zero_()
    assert np.array_equal(np.asarray(snapshot["tensors"]["Tied.table"]["float32"]), before.numpy())


def test_exported_modules_load(tmp_path):
    parts = Worker()(mixed_state).states[0, "end"]
    files = export_weights(parts, tmp_path / "out.safetensors")
    assert [file.name for file in files] == ["out.safetensors", "out.head.safetensors"]
    for file, fresh, trained in zip(files, (Tied().bfloat16(), nn.Linear(3, 1)), mixed_state.modules, strict=True):
        fresh.load_state_dict(load_file(file))
        torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="no PyTorch model"):
        export_weights({"model": {"values": []}}, tmp_path / "out.safetensors")


def test_a_bfloat16_weight_that_is_not_finite_is_found(job):
    checkpoint = {"journal": {"records": []}, "parts": copy.deepcopy(job.states[0, "end"])}
    assert are_finite(checkpoint)
    checkpoint["parts"]["model"]["tensors"]["more"] = arrays.to_tree(torch.tensor([-torch.inf]).bfloat16())
    assert not are_finite(checkpoint)


def test_a_changed_rate_takes_effect_and_what_training_changed_is_kept():
    def script(rate, gamma):
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        scheduler, rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma), []
        for _ in vf.epochs(4, [model, optimizer, scheduler]):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
        return rates

    job = Worker()(lambda: script(1.0, 0.5))
    resumed = Worker(job, (0, 0), (0, 2))(lambda: script(3.0, 0.1))
    assert resumed.returned == pytest.approx([1, 0.5, 0.75, 0.075])
    assert resumed.tasks[0].fingerprint != job.tasks[0].fingerprint
    assert saved_parts(resumed.tasks[0])["settings"] != saved_parts(job.tasks[0])["settings"]


def test_the_digest_covers_weights_buffers_and_the_loops_optimizer():
    model = nn.BatchNorm1d(3)
    optimizer, digests = torch.optim.SGD(model.parameters(), momentum=0.9), {vf.digest(model)}
    for _ in vf.epochs(1, [model, optimizer]):
        assert digests == {vf.digest(model)}
        optimizer.state[model.bias]["momentum_buffer"] = torch.ones(3)
    for tensor in model.weight, model.running_var, optimizer.state[model.bias]["momentum_buffer"]:
        tensor.data += 1
        digests.add(vf.digest(model))
    assert len(digests) == 4 and vf.digest(model) == vf.digest(model, optimizer) == vf.digest(torch.compile(model))
