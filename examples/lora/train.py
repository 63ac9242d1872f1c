"""Teaches DistilGPT2 to write like Python's manual, with LoRA. Resize it while it trains, and the digest is the same:

    virtualflow run --dir runs/lora --virtual-nodes 4 -- python examples/lora/train.py &
    sleep 90; virtualflow scale runs/lora 2

The model is distilbert/distilgpt2 (Hugging Face; Apache-2.0). The text comes with Python (Python Software Foundation;
PSF licence). It needs the packages in requirements/examples.txt.
"""

import argparse
import re
from pydoc_data.topics import topics

import keras
import keras_hub

import virtualflow as vf

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--sentences", type=int, default=640)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--int8", action="store_true", help="quantize the frozen weights")
args = parser.parse_args()

vf.init(seed=0)
manual = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,]{40,140}\.", manual)))[: args.sentences]

model = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
model.preprocessor.sequence_length = 32
if args.int8:
    # The embedding also makes the logits. In int8, Keras takes a wrong gradient through that, and the loss rises.
    model.backbone.quantize("int8", filters=lambda layer: layer is not model.backbone.token_embedding)
model.backbone.enable_lora(rank=4)
model.compile(
    optimizer=keras.optimizers.AdamW(2e-3),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=["accuracy"],
    sampler="greedy",
)
history = vf.fit(model, sentences, epochs=args.epochs, batch_size=16, virtual_nodes=4)

if vf.is_chief():
    model.backbone.save_lora_weights(vf.output_dir() / "manual.lora.h5")
    print(model.generate("An exception is raised", max_length=24))
