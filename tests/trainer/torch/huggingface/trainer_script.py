"""LoRA with `vf.Trainer`, with a little of all that must reach a newcomer: dropout, augmentation, and callbacks."""

import json
import random
import time

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import virtualflow.torch as vf
from testbed import faults

EVALUATIONS = 12
STEPS = 5 * EVALUATIONS

vf.init(seed=2)
faults.install()


class Texts(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"input_ids": [1 + index * place % 50 for place in range(random.randint(3, 8))]}


def pad(examples):
    tokens = pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


class Pace(transformers.TrainerCallback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        faults.reach("step")
        # The pauses grow towards the end, so that the job outlasts a test's faults on any machine.
        if (faults.CONTROL / "slow").exists() and not faults.is_following():
            time.sleep(60 / (STEPS + 1 - state.global_step))


class Counting(vf.Trainer):
    logged = 0

    def log(self, *arguments, **options):
        self.logged += 1
        super().log(*arguments, **options)


scores = []


def metrics(prediction):
    """The first evaluation is the best, so early stopping has to count through every fault."""
    scores.append(len(scores))
    return {"score": 1 / trainer.state.global_step, "mean": float(prediction.predictions.mean())}


config = transformers.GPT2Config(vocab_size=4096, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
args = transformers.TrainingArguments(
    vf.output_dir(),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_steps=2 * STEPS,
    learning_rate=0.01,
    dataloader_num_workers=1,
    logging_steps=3,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    save_total_limit=1,
    load_best_model_at_end=True,
    metric_for_best_model="score",
)
trainer = Counting(
    model,
    args,
    pad,
    Texts(70),
    Texts(20),
    compute_metrics=metrics,
    preprocess_logits_for_metrics=lambda logits, labels: logits[:, 0, :2],
    callbacks=[pace := Pace(), transformers.EarlyStoppingCallback(EVALUATIONS - 1)],
    virtual_nodes=4,
)
trainer.train()
predictions = trainer.predict(Texts(50)).predictions

if vf.is_chief():
    logs = [
        {k: v for k, v in each.items() if "runtime" not in k and "second" not in k}
        for each in trainer.state.log_history
    ]
    result = {"digest": vf.digest(model, trainer.optimizer), "logs": logs, "predictions": predictions.tolist()}
    (vf.output_dir() / "result.json").write_text(
        json.dumps(result | {"steps": pace.steps, "counts": [trainer.logged, scores]})
    )
