"""The loader's batches are PyTorch's, and depend on nothing but the position."""

import itertools
import random
import runpy
import types

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

import virtualflow.torch as vf
from virtualflow.backends.torch.data.positions import Positions
from virtualflow.core import codec, runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SCRIPT_GENERATOR = random.Random(1)


class Augmented(torch_data.Dataset):
    """Each example has its index, and a draw from every kind of generator."""

    def __init__(self, size=22):
        self.size, self.read = size, []
        self.numpy, self.torch, self.late = np.random.default_rng(), torch.Generator(), None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        self.late = self.late or np.random.RandomState()
        draws = [torch.rand(()), random.random(), np.random.rand(), self.numpy.random(), self.late.rand()]
        return torch.tensor([index, *draws, torch.rand((), generator=self.torch), SCRIPT_GENERATOR.random()])


class Sharded(torch_data.IterableDataset):
    def __init__(self, size=23, noise=0.0):
        self.size, self.noise, self.passes = size, noise, 0

    def __iter__(self):
        self.passes += 1
        info = torch_data.get_worker_info()
        for index in range(info.id if info else 0, self.size, info.num_workers if info else 1):
            yield torch.tensor([index, self.passes, self.noise * random.random()])


class Buckets:
    """A batch sampler that shuffles in place, so that each pass depends on all earlier ones."""

    def __init__(self):
        self.batches = [list(range(start, min(start + 5, 22))) for start in range(0, 22, 5)]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


def rows(batch):
    return torch.cat([batch.part(node) for node in range(batch.virtual_nodes) if batch.rows_of(node)])


def read(positions, loader, count, group=None):
    found = []
    for _ in range(count):
        found.append(rows(positions.read("train", loader, group)))
        positions.consume("train")
    return found


def are_equal(ours, theirs):
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def share(nodes, gather=None):
    return types.SimpleNamespace(nodes=nodes, size=2, gather=gather)


@pytest.fixture
def in_job(monkeypatch):
    monkeypatch.setattr(runtime, "is_in_job", lambda: True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 5, "drop_last": True},
        {"batch_size": 2, "sampler": [7, 7, -1, 0, 3]},
        {"batch_sampler": [[1, 2, 3], [4]]},
        {"batch_size": None, "sampler": [[1, 2, 3], [4, 5]]},
        {"batch_size": 5, "num_workers": 2, "prefetch_factor": 1, "persistent_workers": True, "pin_memory": False},
    ],
    ids=str,
)
def test_batches_are_those_of_pytorch(options):
    x = torch.rand(30, 3)
    for dataset in (torch_data.TensorDataset(x), torch_data.Subset(torch_data.TensorDataset(x), range(29, 7, -1))):
        plain = torch_data.DataLoader(dataset, **options)
        loader = vf.DataLoader(dataset, virtual_nodes=4, **options)
        ours = [torch.cat([batch.part(node)[0] for node in range(4) if batch.rows_of(node)]) for batch in loader]
        assert are_equal(ours, [x for (x,) in plain]) and len(loader) == len(plain)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "drop_last": True}, {"num_workers": 3, "persistent_workers": True}], ids=str
)
def test_an_iterable_dataset_gives_the_batches_of_pytorch(options):
    plain = torch_data.DataLoader(Sharded(), 4, **options)
    expected, positions = [*plain, *plain], Positions(Stream(()))
    assert are_equal(read(positions, vf.DataLoader(Sharded(), 4, virtual_nodes=3, **options), len(expected)), expected)
    positions.close()


def test_each_example_has_draws_of_its_own_whoever_loads_it():
    def passes(**options):
        positions = Positions(Stream(()))
        found = torch.cat(read(positions, vf.DataLoader(Augmented(), 8, shuffle=True, **options), 6))
        positions.close()
        return found

    states = torch.get_rng_state(), random.getstate(), SCRIPT_GENERATOR.getstate()
    alone = passes()
    assert torch.equal(states[0], torch.get_rng_state()) and states[1:] == (
        random.getstate(),
        SCRIPT_GENERATOR.getstate(),
    )
    first, second = alone[:, 0].view(2, 22).tolist()
    assert sorted(first) == sorted(second) == list(range(22)) and first != second
    assert alone[:, 1:].unique().numel() == alone[:, 1:].numel()
    assert torch.equal(alone, passes(virtual_nodes=3))
    assert torch.equal(alone, passes(virtual_nodes=5, num_workers=2))
    assert torch.equal(alone, passes(virtual_nodes=3, num_workers=1, collate_fn=torch.stack))


def test_the_generator_argument_decides_the_order():
    def order(seed):
        return [*next(iter(vf.DataLoader(range(50), 50, True, generator=torch.Generator().manual_seed(seed))))]

    assert order(1) == order(1) != order(2)


def test_getitems_is_called_once_for_each_node():
    class Bulk(list):
        def __getitems__(self, indexes):
            return [torch.tensor([index, len(indexes)]) for index in indexes]

    [batch] = vf.DataLoader(torch_data.Subset(Bulk(range(9)), [8, 6, 4]), 3, virtual_nodes=2)
    assert rows(batch).tolist() == [[8, 2], [6, 2], [4, 1]]


def test_a_worker_loads_only_its_own_rows_also_when_they_change():
    dataset, positions = Augmented(), Positions(Stream(()))
    dataset[0]
    loader = vf.DataLoader(dataset, 8, virtual_nodes=4)
    for nodes, expected in [(range(1, 2), [2, 3]), (range(2, 4), [12, 13, 14, 15]), (range(0), [])]:
        dataset.read.clear()
        batch = positions.read("train", loader, share(nodes))
        positions.consume("train")
        assert [int(index) for node in nodes for index in batch.part(node)[:, 0]] == dataset.read == expected
    assert batch.part(1)[:, 0].tolist() == [18, 19]


def test_workers_send_each_other_the_examples_that_collate_fn_needs():
    def centred(examples):
        return torch.stack(examples) - torch.stack(examples).mean(0)

    def worker(group):
        dataset = Augmented()
        dataset[0]
        dataset.read.clear()
        batch = Positions(Stream(())).read(
            "train", vf.DataLoader(dataset, 6, collate_fn=centred, virtual_nodes=3), group
        )
        return batch, dataset.read

    sent = []
    worker(share(range(2), lambda compute: sent.extend(map(compute, range(2))) or [None] * 3))
    batch, loaded = worker(share(range(2, 3), lambda compute: codec.from_bytes(codec.to_bytes([*sent, compute(2)]))))
    assert torch.equal(rows(batch), rows(worker(None)[0])) and loaded == [4, 5]
    assert batch.part(2)[:, 0].tolist() == [1.5, 2.5]


LOADERS = {
    "shuffled": lambda: vf.DataLoader(Augmented(), 5, shuffle=True, virtual_nodes=2),
    "weighted": lambda: vf.DataLoader(
        Augmented(), 5, sampler=torch_data.WeightedRandomSampler(range(22), 22, generator=torch.Generator())
    ),
    "buckets": lambda: vf.DataLoader(Augmented(), batch_sampler=Buckets(), virtual_nodes=2),
    "endless": lambda: vf.DataLoader(Augmented(), 5, sampler=iter(lambda: random.randrange(22), None)),
    "iterable": lambda: vf.DataLoader(Sharded(noise=1), 5, virtual_nodes=2),
    "sharded": lambda: vf.DataLoader(Sharded(noise=1), 5, virtual_nodes=2, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("skipped", [10, 12])
def test_a_newcomer_takes_up_a_position(kind, skipped, in_job):
    ours, theirs = LOADERS[kind](), LOADERS[kind]()
    member, newcomer = Positions(Stream(())), Positions(Stream(()))
    read(member, theirs, skipped)
    newcomer.load(codec.from_bytes(codec.to_bytes(member.save())))
    getattr(ours.dataset, "read", []).clear()
    found = read(newcomer, ours, 5)
    assert are_equal(found, read(member, theirs, 5)) and newcomer.save() == member.save()
    if hasattr(ours.dataset, "read"):
        assert len(ours.dataset.read) == sum(map(len, found))
    member.close(), newcomer.close()


def test_an_endless_sampler_goes_on_past_what_is_drawn_at_once():
    loader = vf.DataLoader(range(7), 1, sampler=itertools.cycle(range(7)))
    assert [int(batch[0]) for batch in itertools.islice(loader, 600)] == [index % 7 for index in range(600)]


def test_passes_outside_the_loop_differ_and_leave_training_alone():
    def trained(peeks):
        vf.init()
        loader = vf.DataLoader(range(20), 20, shuffle=True)
        seen = [next(iter(loader)).tolist() for _ in range(peeks)]
        for _ in vf.epochs(1, state=[]):
            for batch in loader:
                seen.append(batch.tolist())
        return seen

    first, second, third = trained(2)
    assert first != second and trained(0) == [third]


def test_workers_whose_data_differ_do_not_agree(in_job):
    def agreement(dataset, **options):
        return next(iter(vf.DataLoader(dataset, 4, **options))).agreement

    x = torch.arange(5000.0)
    changed = x.index_fill(0, torch.tensor(1234), 0)
    assert agreement(torch_data.TensorDataset(x)) == agreement(torch_data.TensorDataset(x.clone()))
    assert agreement(torch_data.TensorDataset(x)) != agreement(torch_data.TensorDataset(changed))
    assert agreement(Augmented()) == agreement(Augmented()) != agreement(Augmented(23))
    assert agreement(["a", "b"]) != agreement(["b", "a"])
    assert agreement(range(9), sampler=[1, 2]) != agreement(range(9), sampler=[2, 1])
    assert agreement(Sharded()) == agreement(Sharded()) != agreement(Sharded(noise=1))


def test_an_iterable_dataset_that_has_changed_is_not_resumed(in_job):
    before, after = Positions(Stream(())), Positions(Stream(()))
    read(before, vf.DataLoader(Sharded(), 5), 2)
    after.load(before.save())
    with pytest.raises(FatalError, match="batch 2 of pass 1 is not the one"):
        read(after, vf.DataLoader(Sharded(noise=1), 5), 1)


def test_a_dataset_that_depends_on_its_past_is_refused_in_a_job(in_job):
    class Counting(Augmented):
        def __getitem__(self, index):
            self.read.append(index)
            return len(self.read)

    with pytest.raises(FatalError, match="Counting gave two different values"):
        vf.DataLoader(Counting())


def test_the_jobs_sizes_apply_and_bind_only_training():
    job = runtime.current()
    job.virtual_nodes, job.global_batch_size = 4, 8
    loader = vf.DataLoader(range(20))
    assert (loader.batch_size, loader.virtual_nodes) == (8, 4)
    with pytest.raises(FatalError, match="virtual_nodes=2, but the job has virtualNodes: 4"):
        vf.DataLoader(range(20), virtual_nodes=2)
    [batch] = vf.DataLoader(range(20), 20)
    with pytest.raises(FatalError, match="batch_size=20, but the job has globalBatchSize: 8"):
        batch.check_for_training()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": torch_data.DistributedSampler(range(9), 2, 0)}, "Remove the sampler"),
        ({"batch_sampler": torch_data.BatchSampler(torch_data.DistributedSampler(range(9), 2, 0), 2, False)}, "Remove"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"shuffle": True, "sampler": [1]}, "mutually exclusive"),
    ],
)
def test_arguments_that_cannot_work_are_refused(options, message):
    with pytest.raises(FatalError, match=message):
        vf.DataLoader(range(9), **options)


def test_a_loader_is_the_same_one_after_its_line_has_moved(tmp_path):
    """Otherwise a resumed job would not replay the earlier passes of a sampler that keeps state."""
    origins = []
    for name, gap in [("before.py", ""), ("after.py", "\n\n")]:
        making = "first = vf.DataLoader(range(4))\nsecond = vf.DataLoader(range(4))\n"
        (script := tmp_path / name).write_text(gap + making)
        made = runpy.run_path(str(script), {"vf": vf})
        origins.append((made["first"].origin, made["second"].origin))
    assert origins[0] == origins[1] and len(set(origins[0])) == 2
