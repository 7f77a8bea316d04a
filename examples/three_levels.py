"""Defines a format with three levels of scales, and measures its quality and speed on a real model.

python examples/three_levels.py TEXT_FILE [--model HUB_NAME_OR_FOLDER] [--device DEVICE]
"""

import argparse
import copy
import functools
from pathlib import Path

import torch
from quickstart import seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewbits as fb

# Each 16 weights have a 4-bit scale, under a 4-bit float for each 64, under a bfloat16 for the
# row. That is a little less than NVFP4's 4.5 bits a weight. The finest level searches for its best
# code, and has a sign because the values of iq4 reach further on one side.
THREE_LEVELS = fb.Scheme(
    "iq4", levels=[fb.Level(16, "int4", "mse"), fb.Level(64, "ue2m2none"), fb.Level("row", "bf16")]
)
SCHEMES = {"three levels": THREE_LEVELS, **{name: name for name in ("nvfp4", "hif4", "q4_k")}}
WINDOW, WINDOWS = 512, 4

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="Evaluate on 2,048 tokens of this UTF-8 text.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
arguments = parser.parse_args()
device = torch.device(arguments.device)
dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

floats = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
floats.requires_grad_(False)
tokens = AutoTokenizer.from_pretrained(arguments.model)(
    arguments.text.read_text(encoding="utf-8-sig"), verbose=False, return_tensors="pt"
).input_ids
windows = tokens[:, : WINDOWS * WINDOW].to(device).split(WINDOW, dim=1)


def predictions(model):
    return torch.cat([model(window).logits[0].float().log_softmax(-1) for window in windows])


def step(model):
    return seconds(functools.partial(model, windows[0][:, :1]), device)


expected = predictions(floats)
print(f"{arguments.model} on {device}, with {len(expected)} tokens. The format is {THREE_LEVELS}.")
print(f"{'weights':14}{'bits':>6}{'SNR':>9}{'KL':>8}{'one token':>12}")
print(
    f"{str(dtype).removeprefix('torch.'):14}{8 * dtype.itemsize:6.2f}{step(floats) * 1e3:26.1f} ms"
)
for name, scheme in SCHEMES.items():
    model = copy.deepcopy(floats)
    fb.nn.convert(model, scheme, skip=["lm_head"])
    pairs = zip(model.parameters(), floats.parameters(), strict=True)
    pairs = [(q, w) for q, w in pairs if isinstance(q, fb.QuantizedTensor)]
    bits = 8 * sum(q.nbytes for q, _ in pairs) / sum(w.numel() for _, w in pairs)
    noise = sum((q.dequantize(torch.float32) - w).square().sum() for q, w in pairs)
    snr = 10 * (sum(w.float().square().sum() for _, w in pairs) / noise).log10()
    divergence = (expected.exp() * (expected - predictions(model))).sum(-1).mean()
    print(f"{name:14}{bits:6.2f}{snr:6.1f} dB{divergence:8.3f}{step(model) * 1e3:9.1f} ms")
