"""A function that does more than compute a loss is right, or is refused by name."""

import csv
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import virtualflow.torch as vf
from tests.trainer.torch.step.scripts import assert_like_plain, examples, mlp, ordinary, train
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.step import side_effects
from virtualflow.backends.torch.step.nodes import NodeContext
from virtualflow.core.errors import FatalError


def run_with(effect):
    """Trains a model whose function also calls `effect(model, loss)`, and adds what that returns to the loss."""

    def script():
        model = mlp()

        def loss_of(batch):
            loss = model(batch[0]).square().mean()
            extra = effect(model, loss)
            return loss + extra if torch.is_tensor(extra) and extra.requires_grad else loss

        return ordinary(model, loss_of)

    return train(script)


def effects():
    losses, stats, meter, count = [], {}, SimpleNamespace(total=torch.zeros(())), 0
    confusion, numbers, rare = np.zeros(3), itertools.count(), []

    def counts(model, loss):
        nonlocal count
        count += 1

    def notes_a_rare_event(model, loss):
        if not rare:
            rare.append("once")

    scores, table, recent, writer = np.zeros(10_000), dict.fromkeys(range(99), 0.0), [0] * 99, csv.Sniffer()

    class Calls:
        made = 0

    return {
        "changes Calls.made": lambda model, loss: setattr(Calls, "made", Calls.made + 1),
        r"changes the parameter \S*0.weight": lambda model, loss: model[0].weight.data.mul_(0.99),
        "changes losses": lambda model, loss: losses.append(1),
        r"changes stats\['best'\]": lambda model, loss: stats.update(best=0.5),
        "changes meter.total": lambda model, loss: meter.total.add_(1),
        "changes confusion": lambda model, loss: np.add.at(confusion, 0, 1),
        "changes scores": lambda model, loss: scores.put(-1, 1),
        "changes table": lambda model, loss: table.update({7: 0.5}),
        "changes recent": lambda model, loss: recent.__setitem__(5, 1),
        "changes writer.preferred": lambda model, loss: writer.preferred.append("|"),
        "changes count": counts,
        "changes rare": notes_a_rare_event,
        "the iterator numbers": lambda model, loss: next(numbers),
        r"calls backward\(\)": lambda model, loss: loss.backward(retain_graph=True),
        r"changes a \.grad": lambda model, loss: setattr(model[2].bias, "grad", torch.ones(3)),
        r"changes the parameter \S*2.bias": lambda model, loss: model[2].bias.detach().zero_(),
    }


@pytest.mark.parametrize("message", effects())
def test_what_would_depend_on_the_mapping_is_refused(message):
    with pytest.raises(FatalError, match=rf"\.py:\d+: .*{message}"):
        run_with(effects()[message])


def test_a_meter_of_a_library_is_refused_in_training_and_in_evaluation():
    class Meter(nn.Module):
        __module__ = "torch.nn"

    meter = Meter()
    meter.calls = 0
    exec(compile("def count(meter): meter.calls += 1", "<library>", "exec"), library := {})
    with pytest.raises(FatalError, match=r"changes meter\.calls"):
        run_with(lambda model, loss: library["count"](meter))
    with pytest.raises(FatalError, match=r"changes meter\.calls"):
        vf.evaluate(lambda batch: library["count"](meter) or {"x": batch[0].mean()}, vf.DataLoader(examples(8), 4))


def test_a_cache_of_a_library_is_allowed():
    def script():
        model, prior = mlp(), torch.distributions.Bernoulli(torch.tensor(0.3))
        return ordinary(model, lambda batch: (model(batch[0]) - prior.logits).square().mean())

    assert_like_plain(script)


def test_a_dataset_that_the_function_can_reach_may_fill_its_cache():
    class Cached:
        def __init__(self):
            self.items = [None] * 80

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            self.items[index] = torch.tensor(float(index))
            return self.items[index]

    data = Cached()
    assert vf.evaluate(lambda x: {"x": x.mean() / len(data)}, vf.DataLoader(data, 40)) == {
        "x": pytest.approx(39.5 / 80)
    }


def test_an_effect_that_begins_in_a_later_step_is_refused(monkeypatch):
    monkeypatch.setattr(side_effects, "_ALWAYS", 0)
    monkeypatch.setattr(side_effects, "_SHARE", 1e-9)
    losses = []
    with pytest.raises(FatalError, match="changes losses"):
        run_with(lambda model, loss: current.training().step == 2 and losses.append(1))


def test_a_trainable_tensor_outside_the_state_is_refused():
    def effect(model, loss, temperature=torch.ones((), requires_grad=True)):  # noqa: B008 (`vf.epochs` adopts a variable.)
        return 2 * temperature

    with pytest.raises(FatalError, match=r"trains a default of effect, which is not in the state"):
        run_with(effect)
    hidden = iter([nn.Parameter(torch.ones(()))]).__reduce__  # Only the graph leads to it.
    with pytest.raises(FatalError, match=r"a parameter of shape \[\] that is not in the state"):
        run_with(lambda model, loss: 2 * hidden()[1][0][0])


def test_a_graph_from_outside_the_function_is_refused():
    def script():
        model = mlp()
        penalty = model[0].weight.square().sum()
        return ordinary(model, lambda batch: model(batch[0]).mean() + penalty)

    with pytest.raises(FatalError, match="compute that tensor within the function"):
        train(script)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.length, self.seen = None, 0, None

    def forward(self, x):
        if self.length < x.shape[1]:
            self.table, self.length = torch.arange(x.shape[1]), x.shape[1]
        self.seen = x
        return x * self.table / 8


def test_caches_and_stored_activations_are_allowed():
    def script():
        model, features = mlp(Caching()), {}
        model[0].register_forward_hook(lambda module, inputs, output: features.update(first=output))
        return ordinary(model, lambda batch: (model(batch[0]).sum(1) + features["first"].sum(1)).square().mean() / 50)

    assert_like_plain(script)


def test_a_list_that_each_run_fills_anew_is_allowed():
    def script():
        model, features = mlp(), []
        model[0].register_forward_hook(lambda module, inputs, output: features.append(output))

        def loss_of(batch):
            features.clear()
            return model(batch[0]).mean() + features[0].square().mean()

        return ordinary(model, loss_of)

    assert_like_plain(script)


def test_a_stored_activation_cannot_be_used_later():
    def script():
        state, step = ordinary(model := mlp(Caching()))
        return state, lambda backward, batch: (step(backward, batch), torch.mean(model[2].seen))

    with pytest.raises(FatalError, match=r"2\.seen was stored by the function"):
        train(script)


def test_a_state_that_a_module_carries_to_the_next_batch_is_refused():
    class Carrying(nn.Module):
        hidden = 0

        def forward(self, x):
            x = x + self.hidden
            self.hidden = x.detach()
            return x

    with pytest.raises(FatalError, match=r"2\.hidden"):
        train(lambda: ordinary(mlp(Carrying())), examples(16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, batch: vf.backward(lambda part: model(part[0]), batch), r"one float, not .* shape \[8, 3\]"),
        (lambda model, batch: vf.backward(lambda part: None, batch), "one float, not NoneType"),
        (lambda model, batch: vf.backward(lambda part: part[0].mean(), batch), "depends on no trainable parameter"),
        (lambda model, batch: vf.backward(model, batch.whole()), r"just as vf.DataLoader yields it.*batch\.to\("),
        (lambda model, batch: vf.backward(lambda part: (model(part[0]).mean(), 1), batch), "not tuple.* a buffer"),
        (lambda model, batch: vf.backward(torch.ones(()), batch), "takes a function"),
    ],
)
def test_bad_arguments(call, message):
    model = mlp()
    with pytest.raises(FatalError, match=message):
        train(lambda: ([model], lambda backward, batch: call(model, batch)))


@pytest.mark.parametrize("layer", [0, -1])
def test_a_parameter_that_one_node_changes_in_a_later_step_is_refused(layer, monkeypatch):
    """Autograd itself notices a change to the last layer's weight, which it has saved, but not to the first's."""

    def script():
        model = mlp()

        def loss_of(batch):
            loss = model(batch[0]).square().mean()
            if torch.initial_seed() == 1:
                with torch.no_grad():
                    model[layer].weight.mul_(0.5)
            return loss

        return ordinary(model, loss_of)

    def seed(context, node, has_whole_batch):
        torch.manual_seed(node * current.training().step)

    monkeypatch.setattr(NodeContext, "seed", seed)  # This lets the function tell the second step's second node.
    with pytest.raises(FatalError, match=r"changes the parameter .*weight"):
        train(script)


def keeps_output(module, inputs, output):
    module.last = output.detach()


@pytest.mark.parametrize("hook", [keeps_output, lambda module, _, output: setattr(module, "LAST".lower(), output)])
def test_rows_that_a_hook_stores_on_a_librarys_module_cannot_be_used_later(hook):
    def script():
        state, step = ordinary(model := mlp())
        model[0].register_forward_hook(hook)
        return state, lambda backward, batch: (step(backward, batch), len(model[0].last))

    with pytest.raises(FatalError, match=r"0\.last was stored by the function"):
        train(script)


def test_a_pruned_weight_can_be_used_later():
    def script():
        model = mlp()
        prune.l1_unstructured(model[0], "weight", 0.5)
        state, step = ordinary(model, lambda batch: model(batch[0]).square().mean() + model[0].weight.square().sum())
        return state, lambda backward, batch: (step(backward, batch), (model[0].weight == 0).sum())

    assert_like_plain(script)


@pytest.mark.parametrize("start", [0, torch.zeros(8, 3)])
def test_a_state_that_a_variable_carries_is_refused_in_the_first_step(start, capsys):
    def script():
        model, hidden = mlp(), start

        def loss_of(batch):
            nonlocal hidden
            output = model(batch[0]) + hidden
            hidden = output.detach()
            return output.square().mean()

        return ordinary(model, loss_of)

    with pytest.raises(FatalError, match=r"hidden was stored by the function.* from batch to batch"):
        train(script, examples(8))
    assert "plain loop's" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "reduce",
    [torch.mean, lambda out: out.square().mean().sqrt(), lambda out: (out @ out.T).mean()],
    ids=["apart", "meet", "whole"],
)
def test_a_buffer_gives_the_whole_batchs_accuracy(reduce):
    def script():
        model = mlp()
        model.register_buffer("accuracy", torch.zeros(()), persistent=False)

        def loss_of(batch):
            logits = model(batch[0])
            model.accuracy.copy_((logits.argmax(1) == batch[1]).float().mean())
            return reduce(logits)

        state, step = ordinary(model, loss_of)
        return state, lambda backward, batch: (step(backward, batch), model.accuracy.item())

    ours, _ = assert_like_plain(script)
    assert any(0 < accuracy < 1 for _, accuracy in ours[0])
