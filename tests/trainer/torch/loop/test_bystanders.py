"""Loggers, tokenizers and vocabularies that a loop can reach neither stop it nor slow it down."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import BertTokenizer

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import DATA, Worker, equal_everywhere
from virtualflow.backends.torch.step import interiors, side_effects
from virtualflow.core.errors import FatalError
from virtualflow.core.state.flat_values import Flattener

LOGGERS = """
import threading, time

class Stats:
    beat = 0.0

class Unheld:
    def __init__(self, stop):
        self.beat, self.stats = 0.0, Stats()
        threading.Thread(target=self.pump, args=(stop,), daemon=True).start()

    def pump(self, stop):
        while not stop.wait(0.001):
            self.beat = self.stats.beat = time.time()

class Nested:
    def __init__(self, stop):
        self.beat, self.sender = 0.0, Stats()
        self.sender.thread = threading.Thread(target=Unheld.pump, args=(self, stop))
        self.stats = Stats()
        self.sender.thread.start()
"""
exec(compile(LOGGERS, "<library>", "exec"), library := {"__name__": "a_library"})


class Own:
    def __init__(self, stop):
        self.beat, self.calls = 0.0, 0
        threading.Thread(target=self.pump, args=(stop,)).start()

    def pump(self, stop):
        while not stop.wait(0.001):
            self.tick()

    def tick(self):
        self.beat = time.time()


@pytest.fixture
def stop():
    yield (event := threading.Event())
    event.set()


def train(effect):
    model = nn.Linear(3, 1)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), vf.DataLoader(DATA, 7)

    def loss_of(batch):
        effect()
        return model(batch[0]).square().mean()

    for _ in vf.epochs(1, [model, optimizer]):
        for batch in loader:
            optimizer.zero_grad()
            vf.backward(loss_of, batch)
            optimizer.step()
    return vf.digest(model)


@pytest.mark.parametrize("kind", [library["Unheld"], library["Nested"], Own])
def test_what_a_loggers_thread_changes_is_not_refused(kind, stop):
    def script():
        holder = SimpleNamespace(logger=kind(stop))

        def awaits_a_beat():
            beat = holder.logger.beat
            while holder.logger.beat == beat:
                time.sleep(0.001)

        return train(awaits_a_beat)

    assert equal_everywhere(script).returned == Worker()(lambda: train(lambda: None)).returned


def test_an_object_with_a_thread_does_not_hide_the_functions_own_change(stop):
    logger = Own(stop)
    with pytest.raises(FatalError, match=r"changes logger\.calls"):
        train(lambda: setattr(logger, "calls", logger.calls + 1))


def test_large_objects_are_not_read_again_in_every_evaluation(monkeypatch):
    reads, read = [], interiors.checksums_of
    monkeypatch.setattr(interiors, "checksums_of", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(side_effects, "_SHARE", 1e-12)
    counts = []
    for cheap_seconds in 1e9, 1e9, 0:
        monkeypatch.setattr(side_effects, "_CHEAP_SECONDS", cheap_seconds)
        vf.evaluate(lambda batch: {"x": batch[0].mean()}, vf.DataLoader(DATA, 4, virtual_nodes=1))
        counts.append(len(reads))
    assert counts == [4, 8, 8]


@pytest.mark.parametrize("collates", [False, True])
def test_a_tokenizer_may_be_called_in_the_function_and_in_collate_fn(collates):
    def script():
        tokenizer, model = BertTokenizer(), nn.EmbeddingBag(9, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def encode(texts):
            return tokenizer(list(texts), padding=True, truncation=True, max_length=5, return_tensors="pt")

        loader = vf.DataLoader(["a " * n for n in range(8)], 4, collate_fn=encode if collates else None)
        for _ in vf.epochs(1, [model, optimizer]):
            for batch in loader:
                optimizer.zero_grad()
                vf.backward(lambda rows: model((rows if collates else encode(rows))["input_ids"]).mean(), batch)
                optimizer.step()
        return vf.digest(model)

    equal_everywhere(script)


class Vocabulary:
    def __init__(self):
        self.numbers = {f"{number:040000}": number for number in range(70)}


def test_large_data_is_flattened_only_once_it_has_changed_and_then_reaches_a_newcomer(monkeypatch):
    flattened, flatten = [], Flattener._attributes
    monkeypatch.setattr(Flattener, "_attributes", lambda *all: flattened.append(type(all[1])) or flatten(*all))

    def script(changes_in=1):
        vocabulary, loader = Vocabulary(), vf.DataLoader(DATA, 7)
        numbers = [vocabulary.numbers].copy  # The loop does not see this other way to the dict.
        for epoch in vf.epochs(3, nn.Linear(1, 1)):
            for _ in loader:
                if epoch == changes_in:
                    vocabulary.numbers[len(vocabulary.numbers)] = 0
        return len(numbers()[0])

    assert Worker()(lambda: script(changes_in=None)).returned == 70 and Vocabulary not in flattened
    assert equal_everywhere(script, [2]).returned == 72 and Vocabulary in flattened
