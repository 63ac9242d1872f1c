"""What could not reach a newcomer stops the script by name, under plain `python train.py` too where that shows."""

import contextlib
import copy
import io
import sys
import time

import pytest
import torch
from torch import nn
from tqdm import tqdm

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import DATA, Worker
from tests.trainer.torch.loop.test_joining import set_up
from virtualflow.backends.torch.loop import current
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup


def draws_from_a_generator(model, loader):
    rates = (0.5**step for step in range(99))
    for _ in vf.epochs(2, model):
        for _ in loader:
            model.rate = next(rates)


def keeps_a_copy_of_the_model(model, loader):
    best = None
    for _ in vf.epochs(2, model):
        best = best or copy.deepcopy(model)


def replaces_the_optimizer(model, loader):
    optimizer = torch.optim.SGD(model[0].parameters())
    for epoch in vf.epochs(3, [model, optimizer]):
        if epoch == 1:
            optimizer = torch.optim.SGD(model[2].parameters())
        optimizer.step()


def replaces_the_loader(model, loader):
    for epoch in vf.epochs(3, model):
        if epoch == 1:
            loader = vf.DataLoader(DATA, batch_size=7)
        list(loader)


def replaces_a_layer(model, loader):
    for _ in vf.epochs(2, model):
        model[2] = nn.Linear(4, 1)


def returns_early(model, loader):
    for epoch in vf.epochs(2, model):
        if epoch:
            return epoch
    return -1


def skips_an_else(model, loader):
    for _ in vf.epochs(2, model):
        break
    else:
        print("no early stop")


def lets_the_chief_keep_the_best(model, loader):
    best = 9
    for epoch in vf.epochs(2, model):
        if vf.is_chief() and epoch < best:
            best = epoch


def lets_the_chief_stop(model, loader):
    for _ in vf.epochs(2, model):
        if vf.is_chief():
            break


def keeps_an_answer_of_the_chiefs(model, loader):
    for epoch in vf.epochs(2, model):
        saves = vf.is_chief() and epoch < 5
        for _ in loader:
            model.is_saved = saves


def skips_a_step_that_fails(model, loader):
    for _ in vf.epochs(1, model):
        for batch in loader:
            with contextlib.suppress(KeyError):
                vf.backward(lambda rows: {}["label"], batch)


def stops_at_an_evaluation_that_fails(model, loader):
    for _ in vf.epochs(2, model):
        try:
            vf.evaluate(lambda rows: {}["label"], loader)
        except KeyError:
            break


def hides_a_refusal(model, loader):
    for _ in vf.epochs(1, model):
        with contextlib.suppress(Exception):
            for batch in loader:
                vf.backward(lambda rows: None, batch)


def stops_by_the_clock(model, loader):
    started = time.monotonic()
    for _ in vf.epochs(2, model):
        elapsed = time.monotonic() - started
        if elapsed > 60:
            break


def zips_the_epochs(model, loader):
    for _ in zip(vf.epochs(2, model), [0.1, 0.2], strict=True):
        pass


def keeps_the_epochs(model, loader):
    numbered = enumerate(vf.epochs(2, model))
    for _ in numbered:
        pass


def nests_the_epochs(model, loader):
    for _ in vf.epochs(2, model):
        for _ in vf.epochs(2, model):
            pass


def reads_across_the_loops_start(model, loader):
    next(batches := iter(loader))
    for _ in vf.epochs(2, model):
        next(batches)


def names_a_number(model, loader):
    for _ in vf.epochs(2, [model, 0.5]):
        pass


REFUSALS = {
    draws_from_a_generator: r"\.py:\d+: The loop changes the variable rates,",
    keeps_a_copy_of_the_model: "changes the variable best,",
    replaces_the_optimizer: "changes the variable optimizer,",
    replaces_the_loader: "changes the variable loader,",
    replaces_a_layer: "gives model other parameters",
    returns_early: r"the `return` in line \d+",
    skips_an_else: "skips the loop's `else`",
    lets_the_chief_keep_the_best: "Only the chief changes best",
    lets_the_chief_stop: "Only the chief takes the `break`",
    keeps_an_answer_of_the_chiefs: r"computes saves from vf.is_chief\(\)",
    skips_a_step_that_fails: r"has caught KeyError\('label'\)",
    stops_at_an_evaluation_that_fails: r"has caught KeyError\('label'\)",
    hides_a_refusal: "must return the loss",
    stops_by_the_clock: "depends on a clock",
    zips_the_epochs: r"come through zip\(\)",
    keeps_the_epochs: "kept in a variable",
    nests_the_epochs: "within another",
    reads_across_the_loops_start: r"Call iter\(loader\) again",
    names_a_number: "state holds a float",
}


@pytest.mark.parametrize("script", REFUSALS)
def test_is_refused_at_once(script):
    model, _, loader, _ = set_up(vf)
    with pytest.raises(FatalError, match=REFUSALS[script]):
        script(model, loader)
    assert current.running is None


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model, "activation", torch.relu), r"model\.activation"),
        (lambda model: model.register_forward_hook(lambda *_: None), "the hooks of model"),
    ],
)
def test_a_newcomer_names_what_an_earlier_epoch_has_put_on_the_model(change, name):
    def script():
        model, _, loader, _ = set_up(vf)
        for epoch in vf.epochs(2, model):
            if epoch == 0:
                change(model)
            for _ in loader:
                pass

    job = Worker()(script)
    Worker(job, (0, 0), (0, 2))(script)
    with pytest.raises(FatalError, match=f"has changed {name}"):
        Worker(job, (0, 0), (0, 7))(script)


def test_a_newcomer_that_cannot_get_to_its_batch_says_so():
    def script():
        model, _, loader, _ = set_up(vf)
        for _ in vf.epochs(1, model):
            if not model.training:
                break
            model.eval()
            for _ in loader:
                pass

    with pytest.raises(FatalError, match="pass 1 of epoch 0, but on the way there its script left the loop"):
        Worker(Worker()(script), (0, 0), (0, 2))(script)


@pytest.mark.parametrize("leaves", [False, True])
def test_workers_that_disagree_on_a_break_stop(leaves, monkeypatch):
    def script():
        model, _, loader, _ = set_up(vf)
        for _ in vf.epochs(2, model):
            for _ in loader:
                pass
            monkeypatch.setattr(SoloGroup, "gather", lambda self, compute: [compute(0), not compute(1)])
            if leaves:
                break

    with pytest.raises(FatalError, match="Only some workers have left the loop in epoch 0"):
        Worker()(script)
    assert current.running is None


@pytest.mark.parametrize("error", [KeyError("pruned"), KeyboardInterrupt(), SystemExit(0)])
def test_an_error_leaves_the_loop_as_it_is_and_tracing_as_it_was(error):
    def train(model, loader):
        for _ in tqdm(vf.epochs(2, model), file=io.StringIO()):
            for _ in loader:
                raise error

    model, _, loader, _ = set_up(vf)
    tracer = sys.gettrace()
    with pytest.raises(type(error)) as raised:
        train(model, loader)
    assert raised.value is error and current.running is None and sys.gettrace() is tracer


def test_the_chiefs_answer_may_be_kept_or_passed_on():
    def script():
        model, _, loader, _ = set_up(vf)
        notes = []
        for epoch in vf.epochs(2, model):
            saves, length = epoch < 1 and vf.is_chief(), len(dict(verbose=vf.is_chief()))
            for _ in loader:
                is_quiet = not vf.is_chief()
                notes.append(length if saves and not is_quiet else 0)
        return notes

    assert script() == [1, 1, 1, 0, 0, 0]
