"""Rounds a language model by GPTQ on one text, and measures its perplexity on another.

python examples/gptq.py calibration.txt evaluation.txt --weights nvfp4 --save packed-model
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewbits as fb

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("calibration", type=Path, help="Calibrate on 4,096 tokens of this UTF-8 text.")
parser.add_argument("evaluation", type=Path, help="Evaluate on 2,048 tokens of this UTF-8 text.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weights", default="int4:32:zp")
parser.add_argument("--save", metavar="FOLDER")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)


def windows(path, count):
    text = path.read_text(encoding="utf-8-sig")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False, return_tensors="pt").input_ids
    return tokens[:, : count * WINDOW].split(WINDOW, dim=1)


fb.nn.convert(model, weights=arguments.weights, skip=["lm_head"], simulate=True)
print(fb.nn.calibrate(model, windows(arguments.calibration, 8), method="gptq"))

with torch.no_grad():
    surprises = [
        torch.nn.functional.cross_entropy(model(w).logits[0, :-1], w[0, 1:], reduction="none")
        for w in windows(arguments.evaluation, 4)
    ]
print(f"perplexity {torch.cat(surprises).mean().exp():.3f}")

if arguments.save:
    model.save_pretrained(arguments.save)
    tokenizer.save_pretrained(arguments.save)
