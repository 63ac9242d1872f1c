"""What can be shown of GPUs without one. PyTorch's fake tensors compute nothing, but refuse to mix devices."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import virtualflow.torch as vf
from virtualflow.backends.torch import devices, gpu_setup
from virtualflow.backends.torch.tensors import TorchTensors
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError

CPU, FIRST, SECOND = map(torch.device, ("cpu", "cuda:0", "cuda:1"))


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: 2)
    monkeypatch.setattr(devices, "Gpu", lambda ordinal: SimpleNamespace(name="H100"))
    return devices.TorchDevices()


def test_what_arrives_in_host_memory_is_added_and_joined_on_the_models_gpu(two_gpus):
    tensors = TorchTensors(two_gpus)
    two_gpus.place([SECOND])
    with FakeTensorMode():
        arrived, own = torch.ones(4), torch.ones(4, device=SECOND)
        with pytest.raises(RuntimeError, match="device"):
            arrived + own
        results = [tensors.add(arrived, own), tensors.add(arrived, arrived), tensors.join([arrived, own])]
        assert {each.device for each in results} == {SECOND}
        assert two_gpus.cuda.empty(3, np.dtype(np.int64)).device == FIRST
        two_gpus.place([CPU])
        assert tensors.add(arrived, arrived).device == CPU


def test_a_worker_says_which_gpus_stand_idle_and_offers_nccl_only_for_a_model_on_one(two_gpus):
    assert "has 2 GPUs and its model is on 1" in two_gpus.place([SECOND, CPU, SECOND])
    assert (two_gpus.description, two_gpus.cuda.ordinal(0)) == ("1 x H100", 1)
    assert two_gpus.place([FIRST, SECOND]) is None and two_gpus.description == "2 x H100"
    assert "keeps its model on the CPU" in two_gpus.place([CPU])
    assert (two_gpus.description, two_gpus.cuda) == ("CPU", None)
    with pytest.raises(FatalError, match="The model is on mps"):
        two_gpus.place([torch.device("mps")])


def test_a_loop_whose_model_is_on_the_cpu_of_a_gpu_machine_warns_and_has_the_numerics_of_a_cpu(two_gpus, caplog):
    on_a_cpu = runtime.current().executor.backend.numerics()
    vf.init()
    assert runtime.current().executor.backend.devices.cuda
    for _ in vf.epochs(1, state=[torch.nn.Linear(1, 1)]):
        assert runtime.current().executor.backend.devices.cuda is None
    assert "keeps its model on the CPU" in caplog.text and runtime.current().executor.backend.numerics() == on_a_cpu


def test_a_worker_that_was_given_a_gpu_does_not_train_without_it(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert gpu_setup.check(given=True) is None, "the tests choose the CPU"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "trains on the CPU" in gpu_setup.check(given=False)
    with pytest.raises(FatalError, match="built without CUDA") as caught:
        gpu_setup.check(given=True)
    assert caught.value.reason == "GpuUnusable"


def test_no_kernel_is_chosen_by_its_timing_or_by_the_free_memory(monkeypatch):
    import torch._inductor.config as compiler

    monkeypatch.setattr(gpu_setup, "visible_gpus", lambda: 1)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with compiler.patch(deterministic=False):
        vf.init()
        assert compiler.deterministic and os.environ["CUDNN_CONV_WSCAP_DBG"] == "1024"

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = torch.nn.Linear(1, 1)

    def loss_of(x):
        assert not torch.backends.cudnn.benchmark
        return model(x).mean()

    for _ in vf.epochs(1, state=[model]):
        for batch in vf.DataLoader(torch.ones(2, 1), batch_size=2, virtual_nodes=1):
            vf.backward(loss_of, batch)
    assert model.weight.grad is not None


def test_a_dataset_that_draws_on_a_gpu_gives_a_node_the_same_rows_whatever_was_loaded_before(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))

    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(1, generator=torch.cuda.default_generators[0])

    def last_rows(nodes):
        vf.init()
        batch = next(iter(vf.DataLoader(Noise(), batch_size=4, virtual_nodes=2)))
        return [batch.part(node) for node in nodes][-1]

    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    assert torch.equal(last_rows([0, 1]), last_rows([1]))
