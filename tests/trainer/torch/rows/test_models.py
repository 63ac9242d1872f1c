"""Common models take the fast path."""

import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.trainer.torch.rows.divided import CLASSES, STEPS, WIDTH, divisions_of, sequences
from virtualflow.backends.torch.internals import tracing


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu_()


def cnn():
    block = Residual(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.InstanceNorm2d(4), nn.PReLU())
    resized = (
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(4, 4, 2),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(4).eval(), nn.Linear(4, CLASSES)
    first = nn.Unflatten(1, (1, STEPS)), nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(*first, block, *resized, *head)


def recurrent(model, x, y, z):
    outputs, _ = model["lstm"](x.transpose(0, 1))
    outputs, _ = model["gru"](outputs.transpose(0, 1))
    return F.cross_entropy(model["cell"](outputs[:, -1])[0], z)


def translation(model, x, y, z):
    causal, padding = (
        nn.Transformer.generate_square_subsequent_mask(STEPS).double(),
        (y < 0) & (torch.arange(STEPS) > 0),
    )
    outputs = model(x, x, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
    return F.cross_entropy(outputs.flatten(0, 1), y.flatten())


def attention(model, x, y, z):
    query, key, value = (each.view(len(x), STEPS, 2, 2).transpose(1, 2) for each in model["in"](x).split(WIDTH, 2))
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).reshape(x.shape)
    mixed = model["weights"](F.rms_norm(mixed, [WIDTH]), x, x)[0]
    return F.cross_entropy(torch.einsum("btd,bsd->bts", mixed, x).reshape(-1, STEPS), y.view(-1))


MODELS = {
    "cnn": (cnn, lambda model, x, y, z: F.cross_entropy(model(x), z)),
    "recurrent": (
        lambda: nn.ModuleDict(
            {
                "lstm": nn.LSTM(WIDTH, 3, 2, bidirectional=True),
                "gru": nn.GRU(6, 4, batch_first=True),
                "cell": nn.LSTMCell(4, CLASSES),
            }
        ),
        recurrent,
    ),
    "transformer": (lambda: nn.Transformer(WIDTH, 2, 1, 1, 8, dropout=0, batch_first=True), translation),
    "attention": (
        lambda: nn.ModuleDict(
            {"in": nn.Linear(WIDTH, 3 * WIDTH), "weights": nn.MultiheadAttention(WIDTH, 2, batch_first=True)}
        ),
        attention,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_of_torch(name):
    divisions = divisions_of(*MODELS[name], shares=[range(1, 3)])
    assert {(each.way, each.cause, each.counts_in_graph) for each in divisions} == {("apart", "", True)}


def language_model(name, attention):
    import peft
    import transformers

    size = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    size |= {"intermediate_size": 8, "attn_implementation": attention, "bos_token_id": 1, "eos_token_id": 1}
    if name == "gpt2":
        config = transformers.GPT2Config(**size, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return transformers.GPT2LMHeadModel(config)
    if name == "bert":
        config = transformers.BertConfig(**size, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return transformers.BertForMaskedLM(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**size, num_key_value_heads=1))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")) if name == "lora" else model


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "lora"])
def test_models_of_transformers_with_and_without_padding(name, attention):
    _, labels, _ = sequences().tensors
    mask = (labels >= 0) | (torch.arange(STEPS) == 0)
    data = TensorDataset((labels + 1).clamp(min=1) * mask, mask.long(), labels)

    def loss(model, ids, mask, labels):
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss

    # The library computes the loss in float32.
    divisions = divisions_of(lambda: language_model(name, attention), loss, data, tolerance=1e-5, shares=[range(1, 3)])
    assert {(each.way, each.cause, each.counts_in_graph) for each in divisions} == {("apart", "", True)}


@pytest.mark.slow
def test_the_shortcuts_that_are_known_by_name_exist():
    for module, names in tracing._SHORTCUTS.items():
        source = inspect.getsource(importlib.import_module(module))
        assert [name for name in names if f"def {name}(" not in source] == []
