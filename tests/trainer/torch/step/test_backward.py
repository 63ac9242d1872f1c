"""Ordinary scripts train as under plain PyTorch, with the same bits whichever nodes a worker runs."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from tests.trainer.torch.step.scripts import assert_like_plain, examples, mlp, ordinary

TOKENS = TensorDataset(torch.arange(57).view(19, 3) * 7 % 40, torch.arange(19) % 3)


def loss_with(forward):
    return lambda batch: functional.cross_entropy(forward(batch[0]), batch[1])


@pytest.mark.parametrize(
    "make", [partial(optim.AdamW, fused=True), partial(optim.RMSprop, foreach=True), partial(optim.SGD, momentum=0.9)]
)
def test_optimizers_with_a_scheduler_and_clipping(make):
    def script():
        model = mlp()
        optimizer = make(model.parameters(), lr=0.01)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step(backward, batch):
            optimizer.zero_grad(set_to_none=False)
            loss = backward(loss_with(model), batch)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            return loss, norm

        return [model, optimizer, scheduler], step

    assert_like_plain(script)


def test_the_closure_of_lbfgs():
    def script():
        model = mlp().double()
        optimizer = optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

        def step(backward, batch):
            def closure():
                optimizer.zero_grad()
                return backward(loss_with(model), batch)

            return optimizer.step(closure)

        return [model, optimizer], step

    assert_like_plain(script, examples(19, dtype=torch.float64), tolerance=1e-10)


def test_gradients_accumulate_over_calls():
    def script():
        model = mlp()
        return [model], lambda backward, batch: backward(loss_with(model), batch)

    assert_like_plain(script)


def test_a_scaler_skips_the_steps_that_overflow():
    def script():
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(backward, batch):
            optimizer.zero_grad()
            loss = backward(torch.autocast("cpu", torch.float16)(loss_with(model)), batch, scaler)
            scaler.step(optimizer)
            scaler.update()
            return loss, scaler.get_scale()

        return [model, optimizer, scaler], step

    (results, _, _), _ = assert_like_plain(script, tolerance=2e-3)
    assert [scale for _, scale in results] == [2.0**10] * 3


def test_autocast_around_the_call():
    def script():
        state, step = ordinary(mlp())
        return state, torch.autocast("cpu", torch.bfloat16)(step)

    assert_like_plain(script, tolerance=2e-2)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3), (torch.float64, 1e-13)]
)
def test_parameters_of_other_types(dtype, tolerance):
    assert_like_plain(lambda: ordinary(mlp().to(dtype)), examples(19, dtype=dtype), tolerance=tolerance)


def test_complex_parameters():
    def script():
        model = nn.Linear(6, 3, dtype=torch.complex64)
        return ordinary(model, loss_with(lambda x: model(x * (1 + 1j)).abs()))

    assert_like_plain(script)


def test_frozen_tied_and_unused_parameters():
    def script():
        model = nn.ModuleList([mlp(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Linear(2, 2)])
        model[0][0].requires_grad_(False)
        model[0][3].weight = model[0][2].weight
        return ordinary(model, loss_with(model[0]), optim.AdamW(model.parameters()))

    (_, _, gradients), _ = assert_like_plain(script)
    assert gradients["0.1.weight"] is None and gradients["0.0.0.weight"] is None


def test_a_parameter_that_only_one_node_of_a_later_step_uses():
    data = examples(19)
    data.tensors[0][8, 0] = 50

    def script():
        model = nn.ModuleList([mlp(), nn.Linear(6, 3)])

        def forward(x):
            rare = x[:, :1] > 40
            return model[0](x) + (rare * model[1](x / 50) if rare.any() else 0)

        return ordinary(model, loss_with(forward), optim.SGD(model.parameters(), 0.1, weight_decay=0.1))

    assert_like_plain(script, data)


@pytest.mark.parametrize("kind", ["module", "function", "tied"])
def test_sparse_embeddings(kind):
    def script():
        table = nn.Embedding(50, 3, sparse=kind != "function")
        forward = {
            "module": lambda x: table(x).sum(1),
            "function": lambda x: functional.embedding(x, table.weight, sparse=True).sum(1),
            "tied": lambda x: functional.linear(table(x).sum(1), table.weight),
        }[kind]
        return ordinary(
            table, loss_with(forward), (optim.SGD if kind == "tied" else optim.SparseAdam)(table.parameters())
        )

    (_, _, gradients), _ = assert_like_plain(script, TOKENS)
    assert gradients["0.weight"].is_sparse == (kind != "tied")


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr("virtualflow.core.buckets._LEAST_BUCKET", 256)


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_share_a_layer(reentrant):
    def script():
        model = mlp(nn.Linear(31, 31), nn.Linear(31, 31), width=31)
        twice = partial(checkpoint, model[3], use_reentrant=reentrant)
        return ordinary(model, loss_with(lambda x: model[4](twice(twice(model[:3](x))))))

    _, member = assert_like_plain(script, shares=[range(2, 4)])
    assert bool(member.early) != reentrant


def test_large_gradients_leave_during_the_backward_pass():
    def script():
        model = nn.ModuleList([mlp(nn.Linear(512, 512), nn.Linear(512, 512), width=512), nn.Linear(512, 512)])
        first, second = model[0][2].weight, model[1].weight
        # Autograd gives these two parameters views of one tensor as their gradients.
        both = lambda: (first.view(-1) + second.view(-1)).view(512, 512)  # noqa: E731
        return ordinary(model, loss_with(lambda x: model[0][3:](model[0][:2](x) @ both())))

    _, member = assert_like_plain(script, shares=[range(1, 4)])
    assert member.early


def test_a_gan_with_a_gradient_penalty():
    def script():
        generator, critic = nn.Linear(6, 6), mlp()
        optimizers = [optim.SGD(each.parameters(), 0.1) for each in (critic, generator)]

        def of_critic(batch):
            fake = generator(batch[0].cos()).detach()
            mixed = ((fake + batch[0]) / 2).requires_grad_()
            [slope] = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            return critic(fake).mean() - critic(batch[0]).mean() + ((slope.norm(dim=1) - 1) ** 2).mean()

        def of_generator(batch):
            return -critic(generator(batch[0].cos())).mean()

        def step(backward, batch):
            losses = []
            for optimizer, function in zip(optimizers, (of_critic, of_generator), strict=True):
                optimizer.zero_grad()
                losses.append(backward(function, batch))
                optimizer.step()
            return losses

        return [generator, critic, *optimizers], step

    assert_like_plain(script)


def test_hooks_on_parameters_see_the_whole_gradient_once():
    def script():
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

        @model[0].bias.register_post_accumulate_grad_hook
        def shift(bias):
            bias.grad += 1

        return ordinary(model)

    assert_like_plain(script)


def test_channels_last_gradients_keep_their_layout():
    def script():
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(16, 3))
        return ordinary(model.to(memory_format=torch.channels_last))

    (_, _, gradients), _ = assert_like_plain(script, examples(19, (2, 4, 4)))
    assert gradients["0.0.weight"].is_contiguous(memory_format=torch.channels_last)
