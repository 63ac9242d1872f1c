"""Runs a script's step under plain PyTorch, on one worker, and on a worker that has only some of the nodes."""

import functools
from unittest import mock

import torch
from torch.utils.data import TensorDataset

import virtualflow.torch as vf
from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime, summands
from virtualflow.core.mapping.tree import blocks, fold
from virtualflow.core.task import NO_OVERLAP, Total

NODES = 4


def examples(rows, shape=(6,), dtype=torch.float32):
    random = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(rows, *shape, generator=random).to(dtype), torch.arange(rows) % 3)


class Member:
    """A group's member. One that has all nodes notes their results in `log`, from which others take what they lack."""

    size, rank, chief_rank = 1, 0, 0

    def __init__(self, nodes, log):
        self.nodes, self.log, self.sums, self.early = nodes, log, 0, 0
        self._executor, self._earlier = runtime.current().executor, iter(list(log))

    def sum(self, compute, words=(), overlap=NO_OVERLAP):
        executor, held, self.sums = self._executor, blocks(self.nodes, NODES), self.sums + 1
        if len(self.nodes) == NODES:
            self.log.append([self._copy(compute(node)) for node in self.nodes])
            return Total(executor.sums(compute, self.nodes, NODES, in_place=overlap.in_place)[0], [list(words)])
        parts = {range(n, n + 1): self._copy(each) for n, each in enumerate(next(self._earlier)) if n not in self.nodes}
        offered, running = {block: {} for block in held}, []

        def watched(node):
            running.append(node)
            return compute(node), running.clear()

        def offer(block, vectors):
            offered[held[block]] |= {place: vector.clone() for place, vector in vectors.items()}
            self.early += len(vectors) if running else 0

        if self.nodes:
            own = executor.sums(lambda node: watched(node)[0], self.nodes, NODES, offer, overlap.in_place)
            for block, vectors in zip(held, own, strict=True):
                parts[block] = [offered[block].get(place, vector) for place, vector in enumerate(vectors)]
        add = functools.partial(summands.add, executor.backend.tensors)
        ordered = sorted(parts.items(), key=lambda part: part[0].start)
        return Total(fold(ordered, NODES, lambda left, right: list(map(add, left, right)))[0][1], [list(words)])

    def gather(self, compute):
        if len(self.nodes) == NODES:
            self.log.append([compute(node) for node in self.nodes])
            return self.log[-1]
        return [compute(node) if node in self.nodes else each for node, each in enumerate(next(self._earlier))]

    def _copy(self, sums):
        return [type(each)(*(t.clone() for t in each)) if isinstance(each, tuple) else each.clone() for each in sums]


def plain_backward(function, batch, scaler=None):
    loss = function(batch.whole())
    (scaler.scale(loss) if scaler else loss).backward()
    return loss.detach()


def train(script, data=None, batch_size=8, backward=vf.backward, group=None):
    """`script()` returns the state, and a function that takes `backward` and a batch and makes a step.

    Returns all that the steps returned, and the modules' last values and gradients.
    """
    vf.init()
    state, step = script()
    # The last batch is short, and leaves a node empty.
    loader = vf.DataLoader(data or examples(19), batch_size=batch_size, virtual_nodes=NODES)
    group_for = current.group_for
    with mock.patch.object(current, "group_for", lambda nodes: group or group_for(nodes)):
        epochs = range(1) if backward is not vf.backward else vf.epochs(1, state=state)
        results = []
        for _ in epochs:
            for batch in loader:
                results.append(step(backward, batch))
    modules = torch.nn.ModuleList(each for each in state if isinstance(each, torch.nn.Module))
    return results, dict(modules.state_dict()), {name: each.grad for name, each in modules.named_parameters()}


def assert_same_on_any_worker(script, data=None, batch_size=8, shares=(range(1, 4), range(0))):
    """Returns the result, and the last of the members."""
    log = []
    alone = train(script, data, batch_size, group=Member(range(NODES), log))
    for nodes in shares:
        member = Member(nodes, log)
        torch.testing.assert_close(train(script, data, batch_size, group=member), alone, rtol=0, atol=0, equal_nan=True)
    return alone, member


def assert_like_plain(script, data=None, batch_size=8, tolerance=2e-5, **options):
    ours, member = assert_same_on_any_worker(script, data, batch_size, **options)
    theirs = train(script, data, batch_size, plain_backward)
    torch.testing.assert_close(ours[0], theirs[0], rtol=tolerance, atol=tolerance, check_dtype=False)
    for gradients in (ours[2], theirs[2]):
        gradients |= {name: each.coalesce() for name, each in gradients.items() if each is not None and each.is_sparse}
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=tolerance, atol=tolerance)
    return ours, member


def ordinary(model, loss_of=None, optimizer=None):
    """Returns the state and the step of the usual loop."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)

    def cross_entropy(batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    def step(backward, batch):
        optimizer.zero_grad()
        loss = backward(loss_of or cross_entropy, batch)
        optimizer.step()
        return loss

    return [model, optimizer], step


def mlp(*middle, width=8):
    return torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Tanh(), *middle, torch.nn.Linear(width, 3))
