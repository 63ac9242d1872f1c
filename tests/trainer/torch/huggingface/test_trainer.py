"""`vf.Trainer` against `transformers.Trainer` itself, on tiny models with random weights."""

import json
import types

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import equal_everywhere
from virtualflow.backends.torch.huggingface import callbacks
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError

_random = np.random.default_rng(0)
TEXTS = [_random.integers(1, 20, _random.integers(3, 9)).tolist() for _ in range(23)]
TIMES = "runtime", "per_second", "preparation_time"


def language_model():
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0)
    config.eos_token_id = config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    return transformers.GPT2LMHeadModel(config)


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(language_model(), config)


class Classifier(torch.nn.Module):
    """Its mean takes in the padding, so it notices how each micro-batch was padded."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(20, 3)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.embedding(input_ids).mean(1)
        return {"loss": F.cross_entropy(logits, labels[:, 0] % 3), "logits": logits}


def pad(examples):
    tokens = pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": text} for text in TEXTS)


class Contrastive:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs["loss"] + (outputs["logits"] @ outputs["logits"].T).logsumexp(1).mean()
        return (loss, outputs) if return_outputs else loss


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model(**inputs)["loss"])
        return loss.detach()


class Hooks(transformers.TrainerCallback):
    def __init__(self):
        self.calls = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.calls.append((name, state.global_step, state.epoch))


def make(kind, folder, model=language_model, mixin=None, options=None, **arguments):
    torch.manual_seed(0)
    defaults = {"per_device_train_batch_size": 5, "per_device_eval_batch_size": 4, "num_train_epochs": 2}
    defaults |= {"learning_rate": 0.02, "adam_epsilon": 1e-2, "logging_steps": 1, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | arguments)
    examples = [{"input_ids": text} for text in TEXTS]
    given = {"train_dataset": examples, "eval_dataset": examples[:14]} | (options or {})
    given = ({"virtual_nodes": 3} if kind is vf.Trainer else {}) | given
    return (type("Subclass", (mixin, kind), {}) if mixin else kind)(model(), args, pad, **given)


def assert_alike(ours, theirs, tolerance=2e-5):
    for (name, one), other in zip(ours.model.named_parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(one, other, atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}")
    for one, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        one, other = ({k: v for k, v in each.items() if not k.endswith(TIMES)} for each in (one, other))
        assert one == pytest.approx(other, rel=10 * tolerance)


CASES = {
    "tokens, cut": {"max_grad_norm": 0.1, "include_num_input_tokens_seen": "non_padding"},
    "tokens, side by side": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 5},
    "means, cut": {"model": Classifier, "gradient_accumulation_steps": 2},
    "means, side by side": {"model": Classifier, "gradient_accumulation_steps": 3, "dataloader_drop_last": True},
    "own loss": {"model": Classifier, "mixin": Contrastive},
    "own step": {"model": Classifier, "mixin": OwnStep, "gradient_accumulation_steps": 4},
    "lora": {"model": with_lora, "activation_checkpointing": True, "max_steps": 7, "dataloader_num_workers": 1},
    "smoothing": {"label_smoothing_factor": 0.1, "max_steps": 2, "train_sampling_strategy": "sequential"},
    "iterable": {"model": Classifier, "max_steps": 5, "gradient_accumulation_steps": 3, "data": Stream()},
    "bf16": {"bf16": True, "max_steps": 3, "tolerance": 2e-3},
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_logs_and_calls_back_as_transformers_does(case, tmp_path, caplog):
    arguments = {"eval_strategy": "epoch"} | CASES[case]
    tolerance, data = arguments.pop("tolerance", 2e-5), arguments.pop("data", None)
    trainers, hooks = [], [Hooks(), Hooks()]
    for kind, its_hooks in zip((vf.Trainer, transformers.Trainer), hooks, strict=True):
        options = {"callbacks": [its_hooks]} | ({"train_dataset": data} if data else {})
        trainers.append(make(kind, tmp_path, options=options, **arguments))
        trainers[-1].train()
    assert_alike(*trainers, tolerance)
    assert hooks[0].calls == hooks[1].calls
    assert "cannot be" not in caplog.text or case == "own loss"  # No node has had to take a whole batch.


@pytest.mark.parametrize("arguments", [{}, {"batch_eval_metrics": True}, {"eval_do_concat_batches": False}], ids=str)
def test_evaluate_and_predict_give_what_transformers_does(arguments, tmp_path):
    def run(kind):
        seen = []

        def metrics(prediction, compute_result=None):
            seen.append([prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses])
            return {"calls": len(seen), "is_last": compute_result}

        options = {"compute_metrics": metrics, "preprocess_logits_for_metrics": lambda logits, _: logits[..., 0]}
        trainer = make(kind, tmp_path, options=options, include_for_metrics=["loss"], **arguments)
        logs = {name: value for name, value in trainer.evaluate().items() if not name.endswith(TIMES)}
        return logs, [seen, trainer.predict(trainer.train_dataset)[:2]]

    ours, theirs = run(vf.Trainer), run(transformers.Trainer)
    assert ours[0] == pytest.approx(theirs[0])
    torch.testing.assert_close(ours[1], theirs[1])


def test_it_stops_early_and_ends_with_the_best_model(tmp_path):
    def run(kind):
        scores = [3, 5, 4, 4, 9]
        options = {"compute_metrics": lambda _: {"score": scores.pop(0)}}
        options["callbacks"] = [transformers.EarlyStoppingCallback(2)]
        saving = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
        saving |= {"save_total_limit": 1, "load_best_model_at_end": True, "metric_for_best_model": "score"}
        trainer = make(kind, folder := tmp_path / kind.__module__, Classifier, options=options, **saving)
        trainer.train()
        return trainer, sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))

    (ours, our_files), (theirs, their_files) = run(vf.Trainer), run(transformers.Trainer)
    assert_alike(ours, theirs)
    assert (ours.state.global_step, ours.state.best_global_step) == (8, 4) and our_files == their_files
    assert json.loads(next(tmp_path.glob("virtualflow*/*/trainer_state.json")).read_text())["best_metric"] == 5


def test_a_newcomer_at_any_iteration_ends_like_the_job(tmp_path):
    def script():
        options = {"callbacks": [hooks := Hooks()], "compute_metrics": lambda _: {}, "virtual_nodes": None}
        saving = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        trainer = make(vf.Trainer, tmp_path, Classifier, None, options, gradient_accumulation_steps=3, **saving)
        output, logs = trainer.train(), trainer.evaluate()
        history = [each.get("loss") for each in trainer.state.log_history]
        return vf.digest(trainer.model), output.training_loss, logs["eval_loss"], history, hooks.calls

    equal_everywhere(script, jumps=[4])


def test_only_the_chief_writes_and_reports(tmp_path, monkeypatch):
    class Reporter(Hooks):
        __module__ = "transformers.integrations.example"

    monkeypatch.setattr(runtime, "is_in_job", lambda: True)
    monkeypatch.setattr(runtime, "is_chief", lambda: False)
    options = {"callbacks": [reporter := Reporter()]}
    trainer = make(vf.Trainer, tmp_path, Classifier, options=options, save_strategy="epoch", max_steps=1)
    reporter.calls.clear()
    trainer.train()
    trainer.save_model(), trainer.save_state()
    assert not [*tmp_path.iterdir(), *reporter.calls] and not trainer.state.is_world_process_zero
    monkeypatch.setattr(runtime, "is_chief", lambda: True)
    trainer.log({"loss": 1.0})
    assert [call[0] for call in reporter.calls] == ["on_train_begin", "on_log"] and trainer.state.is_world_process_zero
    assert not any(map(callbacks.has_state, trainer.callback_handler.callbacks))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "config.json"),
        ("fsdp", True),
        ("parallelism_config", types.SimpleNamespace()),
        ("auto_find_batch_size", True),
        ("push_to_hub", True),
        ("save_on_each_node", True),
        ("enable_jit_checkpoint", True),
        ("optim", transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE),
    ],
)
def test_arguments_that_cannot_work_are_refused_by_name(name, value, tmp_path):
    args = transformers.TrainingArguments(tmp_path)
    assert hasattr(args, name)
    setattr(args, name, value)
    with pytest.raises(FatalError, match=f"cannot take {name}"):
        vf.Trainer(Classifier(), args)


def test_resuming_and_the_batch_size_are_the_jobs(tmp_path):
    trainer = make(vf.Trainer, tmp_path, Classifier, gradient_accumulation_steps=2)
    with pytest.raises(FatalError, match="cannot take resume_from_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    runtime.current().global_batch_size = 5
    with pytest.raises(FatalError, match=r"gradient_accumulation_steps=10, but the job has globalBatchSize: 5"):
        trainer.train()
