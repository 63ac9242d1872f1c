"""Teaches DistilGPT2 to write like Python's manual, with LoRA. Resize it while it trains, and the digest is the same:

    virtualflow run --dir runs/torch-lora --virtual-nodes 4 -- python examples/torch-lora/train.py &
    sleep 60; virtualflow scale runs/torch-lora 2

The model is distilbert/distilgpt2 (Hugging Face; Apache-2.0). The text comes with Python (Python Software Foundation;
PSF licence). It needs the packages in requirements/torch-examples.txt.
"""

import argparse
import re
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

import virtualflow.torch as vf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--sentences", type=int, default=640)
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()

vf.init(seed=0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
manual = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,]{40,140}\.", manual)))[: options.sentences]
examples = [tokenizer(sentence) for sentence in sentences]

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, fan_in_fan_out=True))
trainer = vf.Trainer(
    model,
    TrainingArguments(
        output_dir=vf.output_dir(),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        num_train_epochs=options.epochs,
        learning_rate=2e-3,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[example for number, example in enumerate(examples) if number % 10],
    eval_dataset=examples[::10],
    virtual_nodes=4,
)
trainer.train()
trainer.save_model(vf.output_dir() / "adapter")

if vf.is_chief():
    prompt = tokenizer("An exception is raised", return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)[0]))
    print("digest", vf.digest(model, trainer.optimizer))
