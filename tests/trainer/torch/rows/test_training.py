"""A function trains as on the whole batch, with the same bits on any worker, and is divided where that is possible."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tests.trainer.torch.rows.divided import CLASSES, STEPS, WIDTH, divisions_of, noting_divisions, sequences
from tests.trainer.torch.step.scripts import NODES, Member, assert_like_plain, assert_same_on_any_worker, train
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.rows import planner, training
from virtualflow.core.errors import FatalError

WEIGHTS = torch.tensor([0.0, 1.0, 3.0], dtype=torch.float64)


def net():
    return nn.Sequential(nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, CLASSES))


def tokens(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def each_token(model, x, y):
    return F.cross_entropy(model(x).transpose(1, 2), y, reduction="none")


def penalty(model):
    return sum(each.square().sum() for each in model.parameters()) * 0.01


def dice(model, x, y, z):
    scores, truth = model(x)[..., 0].sigmoid(), (y == 1).double()
    return 1 - (2 * (scores * truth).sum() + 1) / (scores.sum() + truth.sum() + 1)


def expert_balance(model, x, y, z):
    gates = model(x[:, 0]).softmax(1)
    return F.nll_loss(gates.log(), z) + (F.one_hot(gates.argmax(1), CLASSES).double().mean(0) * gates.mean(0)).sum()


def contrastive(model, x, y, z):
    return F.cross_entropy(model(x[:, 0]) @ model(x[:, 1]).T, torch.arange(len(x)))


def filled_in_place(model, x, y, z):
    outputs = x.new_zeros(len(x), STEPS, CLASSES)
    for step in range(STEPS):
        outputs[:, step] = model(x[:, step])
    outputs[y == 1] = 0.5
    return outputs.square().mean()


def first_row_cleared(model, x, y, z):
    outputs = model(x)
    outputs[0] = 0
    return outputs.square().mean()


def two_batches_in_one(model, x, y, z):
    first, second = model(torch.cat([x[:, 0], x[:, 1]])).chunk(2)
    return (first - second).square().mean()


def gradient_penalty(model, x, y, z):
    [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean() + model(x).mean()


def only_if_selected(model, x, y, z):
    chosen = model(x)[y == 1]
    return model(x).mean() + (chosen.square().mean() if len(chosen) else 0)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient.clamp(-0.01, 0.01)


class Normalized(Reversed):
    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm()


class StraightThrough(Reversed):
    @staticmethod
    def backward(context, gradient):
        return gradient.masked_fill(torch.arange(WIDTH) == 1, 0) / 2


def with_hook_on_weights(model, x, y, z):
    weight = model[0].weight * 2
    weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return F.linear(x, weight).square().mean()


def with_hook(model, x, y, z):
    scores = model(x)
    scores.register_hook(lambda gradient: gradient / gradient.norm())
    return scores.square().mean()


APART = {
    "mean": lambda m, x, y, z: m(x).square().mean(),
    "sum": lambda m, x, y, z: m(x).square().sum() * 0.01,
    "sum over len": lambda m, x, y, z: m(x).square().sum() / len(x),
    "batchmean": lambda m, x, y, z: F.kl_div(m(x).log_softmax(-1), x[..., :3].softmax(-1), reduction="batchmean"),
    "tokens": lambda m, x, y, z: tokens(m, x, y),
    "tokens along an axis": lambda m, x, y, z: F.cross_entropy(m(x).transpose(1, 2), y),
    "time-major tokens": lambda m, x, y, z: tokens(m, x.transpose(0, 1), y.T),
    "smoothed tokens": lambda m, x, y, z: tokens(m, x, y, label_smoothing=0.1),
    "class weights": lambda m, x, y, z: tokens(m, x, y, weight=WEIGHTS, label_smoothing=0.1),
    "tokens and a penalty": lambda m, x, y, z: tokens(m, x, y) + penalty(m),
    "tokens with a learned scale": lambda m, x, y, z: tokens(m, x, y) * m[0].bias[0].exp(),
    "two heads": lambda m, x, y, z: tokens(m, x, y) + 0.3 * tokens(m, x * 2, y),
    "masked mean": lambda m, x, y, z: each_token(m, x, y).sum() / (y >= 0).sum(),
    "clamped count": lambda m, x, y, z: each_token(m, x, y).sum() / (y == 1).sum().clamp(min=9),
    "count and epsilon": lambda m, x, y, z: each_token(m, x, y).sum() / ((y >= 0).double().sum() + 0.5),
    "dividend with no count": lambda m, x, y, z: m(x).square().sum() / (y >= 0).sum(),
    "missing labels": lambda m, x, y, z: F.mse_loss(m(x)[..., 0][y >= 0], y[y >= 0].double()),
    "selected tokens": lambda m, x, y, z: F.cross_entropy(m(x[y >= 0]), y[y >= 0]),
    "picked by arange": lambda m, x, y, z: -m(x[:, 0]).log_softmax(1)[torch.arange(len(x)), z].mean(),
    "distribution": lambda m, x, y, z: -torch.distributions.Categorical(logits=m(x[:, 0])).log_prob(z).mean(),
    "filled in place": filled_in_place,
    "two batches in one": two_batches_in_one,
    "gradient penalty": gradient_penalty,
    "custom function": lambda m, x, y, z: Reversed.apply(m(x)).square().mean(),
    "custom function of weights": lambda m, x, y, z: F.linear(x, StraightThrough.apply(m[0].weight)).square().mean(),
    "checkpoint": lambda m, x, y, z: tokens(lambda x: checkpoint(m, x, use_reentrant=False), x, y),
    "checked length": lambda m, x, y, z: m(x).mean() * (0 < len(x) < 99 and x.shape[:2] == y.shape),
    "fixed mask": lambda m, x, y, z: m(x[:, torch.arange(STEPS) < 2].view(-1, 2, WIDTH)).mean(),
    "unused crossing": lambda m, x, y, z: (x.sort(0), m(x).mean())[1],
}
MEET = {
    "root of a mean": lambda m, x, y, z: m(x).square().mean().sqrt(),
    "dice": dice,
    "expert balance": expert_balance,
    "sum and a penalty": lambda m, x, y, z: m(x).square().sum() * 0.01 + penalty(m),
    "different denominators": lambda m, x, y, z: tokens(m, x, y) + F.cross_entropy(m(x[:, 0]), z) + m(x).mean(),
    "centered": lambda m, x, y, z: (m(x) - m(x).mean(0)).abs().mean(),
    "standardized": lambda m, x, y, z: (m(x) / m(x).std(0).mean() * x[..., :3]).mean(),
    "scaled by the largest": lambda m, x, y, z: m(x / x.abs().max()).square().mean(),
    "covariance": lambda m, x, y, z: (m(x[:, 0]).T @ m(x[:, 1]) / len(x)).square().sum(),
    "rows over len": lambda m, x, y, z: (m(x) / x.size(0)).exp().sum(),
    "selection and a mean": lambda m, x, y, z: m(x)[y >= 0].square().mean() + m(x).mean(),
    "custom function and tokens": lambda m, x, y, z: tokens(lambda x: Reversed.apply(m(x)), x, y),
}
WHOLE = {
    "matmul": contrastive,
    "assignment": first_row_cleared,
    "item": lambda m, x, y, z: m(x).square().sum() / (y >= 0).sum().item(),
    "numpy": lambda m, x, y, z: m(x).square().mean() * float(np.median(x.numpy())),
    "tolist": lambda m, x, y, z: m(x).square().mean() * max(z.tolist()),
    "bool": lambda m, x, y, z: m(x).mean() if (y < 0).any() else m(x).sum(),
    "softmax": lambda m, x, y, z: m(x).softmax(0)[..., 0].square().mean(),
    "roll": lambda m, x, y, z: (m(x) * m(x).roll(1, 0)).mean(),
    "indexing": lambda m, x, y, z: m(x)[:7, 0].square().mean(),
    "max": lambda m, x, y, z: m(x).max(),
    "mul": lambda m, x, y, z: (m(x)[:, 0, 0] * torch.arange(len(x))).mean(),
    "cross_entropy": lambda m, x, y, z: F.cross_entropy(m(x).transpose(0, 1).flatten(0, 1), y.flatten()),
    "div": lambda m, x, y, z: m(x).square().sum() / (len(x) + 1),
    "size": only_if_selected,
    "comparison": lambda m, x, y, z: m(x).mean() * (2 if len(x) in (3, 10) else 1),
    "length": lambda m, x, y, z: m(x).sum() / min(x.shape[0], 3),
    "number of rows": lambda m, x, y, z: sum(m(row).square().mean() for row in x),
    "Normalized": lambda m, x, y, z: Normalized.apply(m(x)).square().mean(),
    "register_hook": with_hook,
    "Reversed": lambda m, x, y, z: F.linear(x, Reversed.apply(m[0].weight)).square().mean(),
    "hook": with_hook_on_weights,
    "cosine_similarity": lambda m, x, y, z: F.cosine_similarity(m(x), x[..., :3], dim=0).mean(),
}


@pytest.mark.parametrize(("way", "name"), [("apart", name) for name in APART] + [("meet", name) for name in MEET])
def test_what_can_be_divided_is(way, name):
    divisions = divisions_of(net, (APART | MEET)[name], shares=[range(1, 3)])
    assert [(each.way, each.cause) for each in divisions] == [(way, "")] * 3


@pytest.mark.parametrize("name", WHOLE)
def test_what_crosses_rows_sees_the_whole_batch_and_is_named(name, caplog):
    divisions = divisions_of(net, WHOLE[name], shares=[range(0)])
    assert [each.way for each in divisions] == ["whole"] * 3
    assert name in divisions[0].cause and (
        name in ("Normalized", "Reversed") or "test_training.py:" in divisions[0].cause
    )
    assert divisions[0].cause in caplog.text


def test_a_batch_size_in_the_code_gets_the_whole_batch():
    divisions = divisions_of(net, lambda m, x, y, z: (m(x) * torch.ones(10, 1, 1)).mean(), sequences(20))
    assert "an error on fewer rows (test_training.py:" in divisions[0].cause


def test_a_length_that_is_rounded_down_to_zero_gets_the_whole_batch():
    assert divisions_of(net, lambda m, x, y, z: m(x).mean() * (1 + len(x) // 8), sequences(10))[0].way == "whole"


@pytest.mark.parametrize(("way", "weight"), [("apart", lambda tasks: 1), ("whole", lambda tasks: tasks[0] in {"a"})])
def test_strings_in_the_batch_matter_only_if_the_function_reads_them(way, weight):
    data = [(x, "a" if row < 3 else "b") for row, x in enumerate(sequences(10).tensors[0])]
    assert divisions_of(net, lambda m, x, tasks: m(x).mean() * weight(tasks), data)[0].way == way


def test_squeezing_needs_two_rows_in_each_node():
    def loss(model, x, y, z):
        return F.binary_cross_entropy_with_logits(model(x[:, 0])[:, :1].squeeze(), (z == 1).double())

    assert [each.way for each in divisions_of(net, loss)] == ["apart", "apart", "whole"]


def test_a_batch_with_no_token_is_as_in_a_plain_loop():
    def script():
        model = net().double()
        return noting_divisions([], model, lambda b: tokens(model, b[0], torch.full_like(b[1], -100)) + penalty(model))

    ours, theirs = (
        train(script, sequences(8)),
        train(script, sequences(8), backward=lambda f, b: f(b.whole()).backward()),
    )
    assert ours[0][0].isnan()
    torch.testing.assert_close(ours[1], theirs[1])


def test_a_modules_backward_hook_sees_the_whole_gradient():
    def make():
        model = net()
        model[1].register_full_backward_hook(lambda module, gradients, _: (gradients[0] / gradients[0].norm(),))
        return model

    assert "backward hook" in divisions_of(make, APART["mean"])[0].cause


def test_a_packed_sequence_gets_the_whole_batch():
    def loss(model, x, y, z):
        packed = pack_padded_sequence(x, (y >= 0).sum(1).clamp(min=1), batch_first=True, enforce_sorted=False)
        return F.cross_entropy(model(packed)[1][0], z)

    assert divisions_of(lambda: nn.GRU(WIDTH, CLASSES), loss)[0].way == "whole"


@pytest.mark.parametrize(
    ("way", "draw"),
    [
        ("apart", lambda x: x * torch.rand(len(x), 1, 1)),
        ("apart", lambda x: F.dropout(x) * np.random.beta(1, 1) * random.random()),
        ("apart", lambda x: x * 2 if torch.rand([]) < 0.0 else x),
        ("whole", lambda x: x * torch.rand(())),
        ("whole", lambda x: x[torch.randperm(len(x))]),
        ("whole", lambda x: x * torch.from_numpy(np.random.rand(len(x), 1, 1))),
    ],
)
def test_a_draw_is_for_a_row_or_else_for_the_whole_batch(way, draw):
    divisions = []

    def script():
        model = net().double()
        return noting_divisions(divisions, model, lambda batch: model(draw(batch[0])).mean())

    assert_same_on_any_worker(script, sequences(16))
    assert {each.way for each in divisions} == {way}


CHANGES = [
    lambda m, x, y, z: tokens(m, x, y),
    lambda m, x, y, z: tokens(m, x - x.mean(0), y),  # The autograd graph is the same.
    lambda m, x, y, z: tokens(m, x, y) + contrastive(m, x, y, z),
    dice,
    lambda m, x, y, z: (m(x) * torch.ones(8, 1, 1)).mean(),
    lambda m, x, y, z: m(x).softmax(1).square().sum(),
    lambda m, x, y, z: m(x).softmax(0).square().sum(),
]


def changing(order, divisions, forgets=False):
    def script():
        model, turn = net().double(), [0]
        state, step = noting_divisions(divisions, model, lambda batch: CHANGES[order[turn[0]]](model, *batch))

        def next_step(backward, batch):
            if forgets:
                training.known.clear()
            loss = step(backward, batch)
            turn[0] += 1
            return loss

        return state, next_step

    return script


def test_a_function_may_change_from_step_to_step():
    order, divisions = [0, 1, 0, 2, 3, 1, 4, 0, 4, 5, 6, 5, 3, 2, 3], []
    assert_like_plain(changing(order, divisions), sequences(8 * len(order)), tolerance=1e-9)
    ways = "apart", "meet", "whole", "meet", "whole", "apart", "whole"
    assert [each.way for each in divisions[: len(order)]] == [ways[turn] for turn in order]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, late: m(x[: len(x) - late]).square().mean(),
        lambda m, x, late: m(x).square().sum() / len(x) ** (0.5 if late else 1.0),
        lambda m, x, late: m(x).square().sum() / (len(x) + late),
    ],
)
def test_a_change_of_only_a_length_or_a_float_is_seen_at_once(function):
    def script():
        model, turns = net().double(), []
        state, step = noting_divisions([], model, lambda batch: function(model, batch[0], len(turns) > 1))
        return state, lambda backward, batch: (step(backward, batch), turns.append(1))[0]

    assert_like_plain(script, sequences(160), 40, tolerance=1e-9, shares=[range(1)])


def test_a_schedule_costs_one_analysis(monkeypatch):
    analyses, analyse = [], planner.analyse
    monkeypatch.setattr(planner, "analyse", lambda *args: analyses.append(1) or analyse(*args))

    def script():
        model = net().double()
        return noting_divisions([], model, lambda batch: model(batch[0]).mean() * 0.9 ** current.training().step)

    train(script, sequences(48))
    assert len(analyses) == 2


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook", "ignore:Full backward hook")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_a_backward_hook_that_comes_late_sees_the_whole_gradient(register):
    def script():
        model, turns = net().double(), []
        state, step = noting_divisions([], model, lambda batch: model(batch[0]).square().mean())

        def next_step(backward, batch):
            if len(turns) == 2:
                getattr(model[1], register)(lambda module, gradients, _: (gradients[0] / gradients[0].norm(),))
            turns.append(1)
            return step(backward, batch)

        return state, next_step

    assert_like_plain(script, sequences(32), tolerance=1e-9, shares=[range(1)])


def test_a_librarys_branch_on_the_batch_size_gets_the_whole_batch():
    exec(compile("def scaled(x): return x * (2 if x.shape[0] * 5 > 40 else 1)", "<library>", "exec"), library := {})
    [division] = divisions_of(
        net, lambda m, x, y, z: library["scaled"](m(x)).mean(), sequences(12), 12, shares=[range(1)]
    )
    assert "the comparison of a length at test_training.py:" in division.cause


def test_what_a_worker_remembers_saves_analyses_and_changes_no_bit(monkeypatch):
    order, analyses, analyse = [0, 0, 3, 0, 3, 0, 3, 3, 0], [], planner.analyse
    monkeypatch.setattr(planner, "analyse", lambda *args: analyses.append(1) or analyse(*args))
    data = sequences(8 * len(order))
    remembering = train(changing(order, []), data)
    assert len(analyses) <= 4
    torch.testing.assert_close(train(changing(order, [], forgets=True), data), remembering, rtol=0, atol=0)


def normalized(kind=nn.BatchNorm1d, **options):
    layers = nn.Conv1d(STEPS, 6, 1), kind(6, **options), nn.Tanh(), nn.Flatten(), nn.Linear(24, 4), kind(4, **options)
    return functools.partial(copy.deepcopy, nn.Sequential(*layers, nn.Linear(4, CLASSES)))


def classes(model, x, y, z):
    return F.cross_entropy(model(x), z)


@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}])
def test_batch_norm_over_few_rows_takes_the_whole_batch(options):
    assert {each.way for each in divisions_of(normalized(**options), classes)} == {"meet"}


def test_batch_norm_stays_within_nodes_of_16_rows_unless_it_is_synchronized():
    assert divisions_of(normalized(nn.SyncBatchNorm), classes, sequences(64), 64)[0].way == "meet"
    make, data, divisions = normalized(), sequences(64), []

    def script():
        model = make().double()
        return noting_divisions(divisions, model, lambda batch: classes(model, *batch))

    [loss], _, _ = train(script, data, 64)
    parts = zip(*(each.chunk(NODES) for each in data.tensors), strict=True)
    torch.testing.assert_close(loss, sum(classes(make().double(), *part) for part in parts).detach() / NODES)
    assert divisions[0].way == "apart"


class Forgetful(Member):
    """Asks for every node twice at each exchange, and for none at some, as redoing, auditing and catching up do."""

    def gather(self, compute):
        said, self.asked = next(self._earlier), getattr(self, "asked", 0) + 1
        for node in [3, 0, 3, 1][: self.asked % 5]:
            np.testing.assert_equal(compute(node), said[node])
        return said


def test_a_node_can_be_taken_up_at_any_meeting():
    make, log = normalized(), []

    def script():
        model = nn.Sequential(nn.Dropout(), make(), nn.Dropout()).double()
        return noting_divisions([], model, lambda batch: classes(model, *batch))

    alone = train(script, sequences(), 10, group=Member(range(NODES), log))
    torch.testing.assert_close(train(script, sequences(), 10, group=Forgetful(range(2, 4), log)), alone, rtol=0, atol=0)


def test_nodes_that_meet_keep_the_autocast_around_the_call():
    make = normalized()

    def script():
        model = make()

        def loss_of(batch):
            scores = model(batch[0].float())
            assert scores.dtype is torch.bfloat16
            return F.cross_entropy(scores, batch[2])

        state, step = noting_divisions([], model, loss_of)
        return state, torch.autocast("cpu")(step)

    assert_like_plain(script, sequences(16), 16, tolerance=0.05)


class Centered(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.net, self.update = net(), update
        self.register_buffer("center", torch.zeros(CLASSES))

    def forward(self, x):
        scores = self.net(x[:, 0])
        centered = scores - self.center.clone()
        self.update(self.center, scores.detach())
        return centered


@pytest.mark.parametrize(
    ("way", "update"),
    [
        ("apart", lambda center, scores: center.mul_(0.9).add_(scores.mean(0), alpha=0.1)),
        ("meet", lambda center, scores: center.add_(scores.sum(0))),
        ("meet", lambda center, scores: center.add_(len(scores))),
        ("meet", lambda center, scores: center.copy_(scores.amax(0))),
        ("whole", lambda center, scores: center.copy_(scores[-1])),
    ],
)
def test_a_buffer_is_updated_from_the_whole_batch(way, update):
    assert {each.way for each in divisions_of(lambda: Centered(update), classes)} == {way}


def test_a_function_that_switches_modes_does_not_take_turns():
    def loss(model, x, y, z):
        with torch.no_grad():
            target = model.eval()(x)
        return F.mse_loss(model.train()(x * 2), target)

    assert "changes a module's attributes" in divisions_of(normalized(), loss)[0].cause


def hooked(model, total):
    passed = []
    model[0].register_forward_hook(lambda module, inputs, output: passed.append(output))
    return lambda batch: model(batch[0]).square().mean().sqrt() + passed.pop().mean()


@pytest.mark.parametrize(
    ("message", "make"),
    [
        (r"test_training.py:\d+: .* no buffer", lambda m, total: lambda b: m(b[0]).mean() + total.add_(b[0].sum())),
        (r"test_training.py:\d+: .* calls backward", lambda m, total: lambda b: m(b[0]).mean().backward()),
        ("an object that all virtual nodes share", hooked),
    ],
)
def test_what_no_division_makes_right_is_refused(message, make):
    total = torch.zeros((), dtype=torch.float64)

    def script():
        model = net().double()
        return noting_divisions([], model, make(model, total))

    with pytest.raises(FatalError, match=message):
        train(script, sequences())
    assert total == 0


def test_the_scripts_own_error_comes_through():
    def script():
        model = net().double()
        return noting_divisions([], model, lambda batch: model(batch[0]).mean() + {}["missing"])

    with pytest.raises(KeyError, match="missing"):
        train(script, sequences())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way", "eager"), [("tokens", "apart", False), ("dice", "meet", True)])
def test_compiled_code_stays_compiled_unless_nodes_meet_within_it(name, way, eager):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    function = (APART | MEET)[name]
    compiled = torch.compile(function, backend=backend)
    divisions = divisions_of(net, lambda *args: (compiled if current.running else function)(*args))
    assert {(each.way, each.compiles, each.eager) for each in divisions} == {(way, True, eager)}
    assert bool(runs) != eager
