"""Random programs, made of operations that keep rows apart and of operations that cross them.

    python -m tests.trainer.torch.rows.programs FIRST_SEED COUNT

trains each against plain PyTorch, and counts the outcomes.
"""

import logging
import random
import sys
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from tests.trainer.torch.rows.divided import STEPS, WIDTH, noting_divisions, sequences
from tests.trainer.torch.step.scripts import plain_backward, train
from virtualflow.core.errors import FatalError

WEIGHTS = torch.tensor([0.5, 1.0, 3.0, 0.0], dtype=torch.float64)


def assigned(h, where, value):
    h = h.clone()
    h[where] = value
    return h


# Each takes the model, activations of (rows, steps, width), the labels, and an axis, which now and then is the rows'.
LAYERS = [
    lambda m, h, y, d: m["linear"](h).tanh(),
    lambda m, h, y, d: m["linear"](h.transpose(0, 1).flatten(0, 1)).view(STEPS, -1, WIDTH).transpose(0, 1),
    lambda m, h, y, d: h.transpose(0, d).reshape(h.shape),
    lambda m, h, y, d: h.softmax(d),
    lambda m, h, y, d: h.cumsum(d) / h.size(d),
    lambda m, h, y, d: h - h.mean(d, keepdim=True),
    lambda m, h, y, d: h / (1 + h.var(d, keepdim=True)),
    lambda m, h, y, d: h * h.sum(d, keepdim=True).sigmoid(),
    lambda m, h, y, d: h - h.detach().amax(d, keepdim=True),
    lambda m, h, y, d: h + h.max(d, keepdim=True).values,
    lambda m, h, y, d: h + h.flip(d),
    lambda m, h, y, d: h * h.roll(1, d),
    lambda m, h, y, d: h.sort(d).values,
    lambda m, h, y, d: h.gather(d, h.argsort(d)),
    lambda m, h, y, d: h.scatter(d, h.argmax(d, keepdim=True), 0.0),
    lambda m, h, y, d: h + h.select(d, 0).unsqueeze(d),
    lambda m, h, y, d: h + h.index_select(d, torch.tensor([0])),
    lambda m, h, y, d: h + h.narrow(d, 0, 1),
    lambda m, h, y, d: torch.stack([each.sin() for each in h.unbind(d)], d),
    lambda m, h, y, d: torch.cat([h, h.cos()], d).chunk(2, d)[1],
    lambda m, h, y, d: h.repeat_interleave(2, d).chunk(2, d)[1],
    lambda m, h, y, d: F.pad(h, [0, 0] * (2 - d) + [1, -1]),
    lambda m, h, y, d: F.normalize(h, dim=d),
    lambda m, h, y, d: F.layer_norm(h, h.shape[d:]),
    lambda m, h, y, d: h.movedim(d, 1).tril().movedim(1, d),
    lambda m, h, y, d: F.scaled_dot_product_attention(*[h.movedim(d, 1)[None]] * 3)[0].movedim(1, d),
    lambda m, h, y, d: m["lstm"](h if d else h.transpose(0, 1))[0].transpose(0, 0 if d else 1),
    lambda m, h, y, d: m["conv"](h),
    lambda m, h, y, d: m["norm"](h),
    lambda m, h, y, d: h + m["table"](y.clamp(min=0)),
    lambda m, h, y, d: h * (y >= 0).unsqueeze(2),
    lambda m, h, y, d: h + torch.arange(h.size(d)).view(-1, *[1] * (2 - d)) * 0.1,
    lambda m, h, y, d: h + h[torch.arange(len(h)), y[:, 0].clamp(min=0)].unsqueeze(1),
    lambda m, h, y, d: h + h[:, y[0].clamp(min=0)] if not d else h + h[:, [1, 0, 2, 4, 3]],
    lambda m, h, y, d: assigned(h, y == 1, h[y == 1].sin()),
    lambda m, h, y, d: assigned(h, (slice(None),) * d + (0,), 0.5),
    lambda m, h, y, d: torch.einsum("btd,bsd,bse->bte" if d else "btd,csd,cse->bte", h, h, h).tanh(),
    lambda m, h, y, d: h + h[:, 0].T @ h[:, 1] @ m["linear"].bias * 0.1,
]
TERMS = [
    lambda m, h, y: h.square().mean(),
    lambda m, h, y: h.sin().sum() * 0.1,
    lambda m, h, y: h.cos().sum() / len(h),
    lambda m, h, y: h.cos().sum() / h.numel(),
    lambda m, h, y: h.sin().mean(0).sum() * h.size(0),
    lambda m, h, y: F.smooth_l1_loss(h[..., 0], y.clamp(min=0).double()),
    lambda m, h, y: F.cross_entropy(h.flatten(0, 1), y.flatten()),
    lambda m, h, y: F.cross_entropy(h.transpose(1, 2), y, WEIGHTS),
    lambda m, h, y: F.cross_entropy(h[:, 0], y[:, 0], label_smoothing=0.2),
    lambda m, h, y: F.cross_entropy(h.transpose(1, 2), y, reduction="none").mean(),
    lambda m, h, y: F.cross_entropy(h.transpose(1, 2), y, reduction="sum") / (y >= 0).sum(),
    lambda m, h, y: (h[..., 0].sin() * (y == 1)).sum() / (y == 1).sum().clamp(min=1),
    lambda m, h, y: h.sin().sum() / ((y == 2).sum() + 2),
    lambda m, h, y: h[y >= 0].square().mean(),
    lambda m, h, y: h[y == 0].sin().sum(),
    lambda m, h, y: h[..., 0].masked_select(y >= 0).cos().mean(),
    lambda m, h, y: (h.sin().sum() + 1) / (h.square().sum() + 1),
    lambda m, h, y: m["linear"].weight.square().sum(),
]
ENDS = [
    *[lambda a, b: a] * 3,
    *[lambda a, b: a + 0.5 * b] * 3,
    lambda a, b: 2 - a / 3,
    lambda a, b: torch.stack([a, b]).mean(),
    lambda a, b: a * b,
    lambda a, b: (a.square() + 1).log(),
    lambda a, b: a / (1 + b.detach().abs()),
]


def outcome(seed):
    """Trains the program of this seed. Returns the first step's way, or raises an error if it is wrong."""
    choose = random.Random(seed)

    def program():
        layers = [(choose.choice(LAYERS), choose.choice([0, 1, 1, 1, 2, 2])) for _ in range(choose.randint(1, 4))]
        return layers, choose.choices(TERMS, k=2), choose.choice(ENDS)

    first = program()
    programs, divisions = [first, first if choose.random() < 0.7 else program(), first], []
    batch_size = choose.choice([4, 8, 10, 13, 20])
    data = sequences(2 * batch_size + choose.randint(2, batch_size))

    def script():
        modules = {"first": nn.Linear(WIDTH, WIDTH), "linear": nn.Linear(WIDTH, WIDTH), "norm": nn.BatchNorm1d(STEPS)}
        modules |= {"lstm": nn.LSTM(WIDTH, WIDTH, batch_first=True), "conv": nn.Conv1d(STEPS, STEPS, 3, padding=1)}
        model, turns = nn.ModuleDict(modules | {"table": nn.Embedding(3, WIDTH)}).double(), [0, 1, 2]

        def loss_of(batch):
            (x, y, _), (layers, terms, end) = batch, programs[turns[0]]
            h = model["first"](x)
            for layer, axis in layers:
                h = layer(model, h, y, axis)
            return end(*(term(model, h, y) for term in terms))

        # At a higher rate some programs diverge, which magnifies their rounding.
        state, step = noting_divisions(divisions, model, loss_of, rate=0.002)
        return state, lambda *arguments: (step(*arguments), turns.pop(0))[0]

    theirs = train(script, data, batch_size, plain_backward)
    ours = train(script, data, batch_size)
    lines = [[each.__code__.co_firstlineno for each in (*dict(layers), *terms, end)] for layers, terms, end in programs]
    context = f"Seed {seed}, with the lines {lines} and the axes {[axis for _, axis in first[0]]}: {divisions}"
    torch.testing.assert_close(
        ours[:2], theirs[:2], rtol=1e-7, atol=1e-10, equal_nan=True, msg=f"{{}}\n{context}".format
    )
    return divisions[0].way.value


if __name__ == "__main__":
    logging.disable()
    start, count = map(int, sys.argv[1:])
    outcomes = Counter()
    for number in range(start, start + count):
        try:
            outcomes[outcome(number)] += 1
        except Exception as error:
            outcomes["refused" if isinstance(error, FatalError) else "wrong"] += 1
            print(number, repr(error))
    print(dict(outcomes))
