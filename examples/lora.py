"""Trains LoRA on a packed language model, and measures its perplexity after each way to merge.

The text is Python's own help. It needs transformers and peft.
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import peft
import torch
import transformers

import fewbits as fb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weights", default="nf4", help="The scheme of the weights.")
parser.add_argument("--steps", type=int, default=40, help="Each step reads 128 tokens.")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()

# The topics repeat some paragraphs, which must not be in both parts of the text.
paragraphs = dict.fromkeys(each for name in sorted(topics) for each in topics[name].split("\n\n"))
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(" ".join(paragraphs), verbose=False, return_tensors="pt").input_ids[0]
torch.manual_seed(0)
windows = tokens.unfold(0, 128, 128)
windows = windows[torch.randperm(len(windows))].to(arguments.device)
held_out, training = windows[:24], windows[24:]


@torch.no_grad()
def report(title, model):
    losses = [model.eval()(batch, labels=batch).loss.item() for batch in held_out.split(4)]
    print(f"{title:28}{math.exp(sum(losses) / len(losses)):8.2f}")


config = fb.nn.FewbitsConfig(arguments.weights)
model = transformers.AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype=torch.float32, quantization_config=config
).to(arguments.device)
report("no adapter", model)

model = peft.get_peft_model(
    model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
)
optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], lr=2e-4)
for step in range(arguments.steps):
    batch = training[step % len(training)][None]
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
report("with the adapter", model)

floats = fb.nn.dequantize(copy.deepcopy(model)).merge_and_unload()
report("merged into floats", floats)
report("merged into packed weights", model.merge_and_unload())
fb.nn.convert(floats, arguments.weights, skip=[torch.nn.Embedding, "lm_head"])
report("those floats converted", floats)
