"""Scripts as users write them give plain PyTorch's result, and the same bits wherever a worker joins."""

import copy
import io
import itertools
import random
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import DATA, VIRTUAL_NODES, Worker, equal_everywhere
from virtualflow.core import runtime


class Plain:
    """PyTorch's own way, under our names."""

    DataLoader = torch.utils.data.DataLoader

    def epochs(n, state):
        return range(n)

    def backward(function, batch):
        (loss := function(batch)).backward()
        return loss.detach()

    @torch.no_grad()
    def evaluate(function, loader):
        return {name: float(mean) for name, mean in function(loader.dataset.tensors).items()}


def set_up(vf):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss_of(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    return model, torch.optim.Adam(model.parameters(), 0.1), vf.DataLoader(DATA, batch_size=5), loss_of


def numbers(model, *more):
    return [*torch.cat([each.flatten() for each in model.parameters()]).tolist(), *map(float, more)]


def code_around_two_passes(vf=vf):
    model, optimizer, loader, loss_of = set_up(vf)
    second = vf.DataLoader(DATA, batch_size=7)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    best, means, tops, started = float("inf"), [], 0, time.time()
    for count, epoch in enumerate(vf.epochs(2, state=[model, optimizer, scheduler])):
        tops += 1 + count
        running, seen = 0.0, 0
        with torch.no_grad():
            model[0].bias.mul_(0.9)
        scheduler.step()
        for index, batch in enumerate(bar := tqdm(loader, file=io.StringIO())):
            optimizer.zero_grad()
            loss = vf.backward(loss_of, batch)
            optimizer.step()
            running, seen = running + loss.item() * (index + 1), seen + 1
            bar.set_postfix(seconds=time.time() - started)
        means.append(running / seen)
        seen = 0
        logs = vf.evaluate(lambda batch: {"loss": loss_of(batch)}, second)
        if logs["loss"] < best:
            best, best_state = logs["loss"], copy.deepcopy(model.state_dict())
        scheduler.step()
        for index, batch in enumerate(second, epoch):
            vf.backward(loss_of, batch)
            if index % 2:
                continue
            optimizer.step()
            optimizer.zero_grad()
    last = numbers(model)
    model.load_state_dict(best_state)
    return last + numbers(model, best, tops, loss, epoch, *means)


def functions_and_early_stopping(vf=vf):
    model, optimizer, loader, loss_of = set_up(vf)
    step, total = 0, torch.zeros(())

    def train_once(weight):
        nonlocal step
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            losses.append(weight * vf.backward(loss_of, batch))
            optimizer.step()
            if (step := step + 1) in (2, 9):
                break
        return sum(losses) / len(losses)

    for _ in vf.epochs(5, state=[model]):
        for repeat in range(2):
            total += train_once(repeat + 1)
        if step >= 9:
            break
    return numbers(model, step, total)


def unfreezing_and_two_calls(vf=vf):
    model, _, loader, loss_of = set_up(vf)
    model[0].requires_grad_(False)
    optimizer, average = torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9), copy.deepcopy(model)
    model.scale = 1.0
    for epoch in vf.epochs(3, state=[model, optimizer]):
        if epoch == 1:
            model[0].requires_grad_(True)
            model.scale = 0.5
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        for batch in loader:
            optimizer.zero_grad()
            vf.backward(lambda batch: model.scale * loss_of(batch), batch)
            optimizer.step()
            for kept, new in zip(average.parameters(), model.parameters(), strict=True):
                kept.data.lerp_(new.data, 0.5)
    anchor = model[0].weight.detach().clone()
    logs = vf.evaluate(lambda batch: {"loss": loss_of(batch)}, loader)
    for _ in vf.epochs(1, state=[model, optimizer]):
        fresh = torch.optim.RMSprop(model.parameters(), 0.01 * logs["loss"])
        for batch in vf.DataLoader(DATA, batch_size=6):
            fresh.zero_grad()
            vf.backward(lambda batch: loss_of(batch) + (model[0].weight - anchor).square().sum(), batch)
            fresh.step()
    return numbers(model) + numbers(average)


def other_ways_to_read(vf=vf):
    model, optimizer, loader, loss_of = set_up(vf)
    second = vf.DataLoader(DATA, batch_size=4)

    def train(*batches):
        optimizer.zero_grad()
        for batch in batches:
            vf.backward(loss_of, batch)
        optimizer.step()

    extra = iter(second)
    for _ in vf.epochs(2, state=[model, optimizer]):
        for left, right in zip(loader, second, strict=False):
            try:
                third = next(extra)
            except StopIteration:
                third = next(extra := iter(second))
            train(left, right, third)
        for batch in itertools.islice(loader, 2):
            train(batch)
    return numbers(model)


def caught_error(vf=vf):
    model, optimizer, loader, loss_of = set_up(vf)
    steps, caught = 0, 0
    for _ in range(2):
        try:
            for _ in vf.epochs(3, state=[model, optimizer]):
                for batch in loader:
                    optimizer.zero_grad()
                    vf.backward(loss_of, batch)
                    optimizer.step()
                    if (steps := steps + 1) % 4 == 0:
                        raise LookupError(steps)
        except LookupError as error:
            caught += error.args[0]
    return numbers(model, caught, steps)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("script", "jumps"),
    [
        (code_around_two_passes, [1, 3]),
        (functions_and_early_stopping, [1, 2]),
        (unfreezing_and_two_calls, []),
        (other_ways_to_read, [2]),
        (caught_error, [1]),
    ],
)
def test_equals_plain_pytorch_and_any_worker_can_take_over(script, jumps):
    job = equal_everywhere(script, jumps)
    assert job.returned == pytest.approx(script(Plain), abs=2e-5)
    vf.init()
    runtime.current().virtual_nodes = VIRTUAL_NODES
    assert script() == job.returned, "a job and a plain `python train.py` differ"


MODULE_LEVEL = """
step, best = 0, 9.0
def note(loss):
    global best
    best = min(best, loss.item())
for epoch in vf.epochs(2, state=[model, optimizer]):
    shuffled = vf.DataLoader(DATA, batch_size=5, shuffle=True)
    noise = torch.distributions.Normal(0.0, 0.1 * (epoch + 1))
    for i, batch in enumerate(shuffled):
        optimizer.zero_grad()
        shift = noise.sample() + random.random() + torch.randn((), generator=generator)
        note(vf.backward(lambda rows: loss_of(rows) * (shift + i) * len(shuffled), batch))
        optimizer.step()
        step += 1
result = vf.digest(model), step, best, torch.rand(()).item(), torch.rand((), generator=generator).item()
"""


def test_globals_and_random_numbers_reach_a_newcomer():
    def script():
        model, optimizer, _, loss_of = set_up(vf)
        names = {"vf": vf, "torch": torch, "random": random, "DATA": DATA, "generator": torch.Generator()}
        names |= {"model": model, "optimizer": optimizer, "loss_of": loss_of}
        exec(compile(MODULE_LEVEL, "train.py", "exec"), names)
        return names["result"]

    job = equal_everywhere(script)
    assert job.returned[1] == 6
    assert job.tasks[0].progress.digest == job.returned[0]


def test_code_that_a_newcomer_repeats_is_not_the_chiefs():
    def script():
        model, optimizer, loader, loss_of = set_up(vf)
        log = io.StringIO()
        for epoch in vf.epochs(2, state=[model, optimizer]):
            print(f"top {epoch}" if vf.is_chief() else "repeated", file=log)
            for batch in loader:
                vf.backward(loss_of, batch)
            print(f"end {epoch}" if vf.is_chief() else "repeated", file=log)
        return log.getvalue().splitlines()

    job = Worker()(script)
    assert job.returned == ["top 0", "end 0", "top 1", "end 1"]
    assert Worker(job, (0, 0), (0, 7))(script).returned == ["repeated", "end 1"]
    assert [(p.step, p.total_steps, trains) for p, trains in job.progress[1:6]] == [
        (0, 6, True),
        (1, 6, True),
        (2, 6, True),
        (3, 6, False),
        (3, 6, False),
    ]
    assert job.progress[2][0].metrics["loss"] > 0


NAMED = """
{first}, {second} = (vf.DataLoader(DATA, batch_size=14, shuffle=True) for _ in range(2))
{generator} = torch.Generator(){gap}
for epoch in vf.epochs(1, model):
    for batch in {first}:
        for each in (batch, next(iter({second})), next(iter(vf.DataLoader(DATA, batch_size=14, shuffle=True)))):
            loss = vf.backward(lambda rows: model(rows[0]).sum() * torch.rand((), generator={generator}), each)
            seen.append((each[1].tolist(), loss.item()))
"""


def test_the_scripts_names_and_line_numbers_change_no_bit():
    def seen_with(**words):
        vf.init()
        names = {"vf": vf, "torch": torch, "DATA": DATA, "model": set_up(vf)[0], "seen": []}
        exec(compile(NAMED.format(**words), "train.py", "exec"), names)
        return names["seen"]

    seen = seen_with(first="a", second="b", generator="g", gap="")
    assert seen == seen_with(first="train", second="other", generator="noise", gap="\n")
    assert len({str(rows) for rows, _ in seen}) == 3
