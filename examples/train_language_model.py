"""Trains a small language model in bfloat16 and in each recipe, and plots the losses.

The model reads bytes. Its text is a file that you name, or else the language reference that ships
with Python. Every run starts from the same weights and sees the same batches.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import fewbits as fb

RECIPES = {
    "bfloat16": None,
    "fp8-tensor": {
        "weights": "e4m3:tensor",
        "activations": "e4m3:tensor",
        "gradients": "e5m2:tensor",
    },
    "fp8-row": {"weights": "e4m3:row", "activations": "e4m3:row", "gradients": "e5m2:row"},
    "deepseek": {"weights": "e4m3:128x128", "activations": "e4m3:128", "gradients": "e4m3:128"},
    "mxfp8": {"weights": "mxfp8:rceil", "activations": "mxfp8:rceil", "gradients": "mxfp8:rceil"},
    "hif8": {"weights": "hif8:tensor", "activations": "hif8:tensor", "gradients": "hif8:tensor"},
    "nvfp4": {
        "weights": "e2m1:16x16:e4m3:global",
        "activations": "nvfp4",
        "gradients": "nvfp4",
        "gradient_rounding": "stochastic",
        "weight_gradient_rotation": 16,
    },
}
HEAD_WIDTH, LEARNING_RATE = 32, 3e-3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (
            self.qkv(self.norms[0](x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256)

    def forward(self, windows):
        """Returns the loss of predicting each byte from those before it."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.blocks(self.bytes(windows[:, :-1]) + self.places.weight)
            return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def train(recipe, windows, held_out, options):
    """Returns the loss at each step, and the final loss on the held-out windows."""
    torch.manual_seed(options.seed)
    model = Model(options.width, options.layers, options.context).to(options.device)
    if recipe is not None:
        fb.nn.convert(model, **recipe, skip=["head"])
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    warm_up = max(options.steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / options.steps)
    )
    # Stochastic rounding draws from torch's own generator, so the batches have another.
    sampler, losses = torch.Generator().manual_seed(options.seed), []
    for _ in range(options.steps):
        loss = model(windows[torch.randint(len(windows), (options.batch,), generator=sampler)])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        total = sum(model(batch) * len(batch) for batch in held_out.split(options.batch))
    return torch.stack(losses).cpu(), total.item() / len(held_out)


def plot(curves, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    baseline = curves["bfloat16"]
    span = max(len(baseline) // 20, 1)
    steps = range(span, len(baseline) + 1)
    for name, losses in curves.items():
        own, base = (each.unfold(0, span, 1).mean(1) for each in (losses, baseline))
        left.plot(steps, own, label=name)
        right.plot(steps, 100 * (own / base - 1))
    left.set(xlabel="step", ylabel="training loss, nats per byte")
    right.set(xlabel="step", ylabel="above bfloat16, %")
    left.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="Train on this file.")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    sizes = {"steps": 600, "batch": 16, "context": 64, "width": 128, "layers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", default="losses.png", help="Save the curves in this file.")
    options = parser.parse_args()
    if min(getattr(options, name) for name in sizes) < 1 or options.width % HEAD_WIDTH:
        parser.error(f"sizes must be 1 or more, and --width a multiple of {HEAD_WIDTH}")
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    length = options.context + 1
    if len(text) < 20 * length:
        parser.error(f"the text has {len(text)} bytes, but needs {20 * length} at least")

    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().to(options.device)
    cut = len(data) - min(len(data) // 20, 32 * options.batch * length)
    windows, held_out = data[:cut].unfold(0, length, 1), data[cut:].unfold(0, length, length)
    curves, finals = {}, {}
    print(f"{'':12}{'held-out loss':>14}{'above bfloat16':>16}")
    for name in dict.fromkeys(["bfloat16", *options.recipes]):
        curves[name], finals[name] = train(RECIPES[name], windows, held_out, options)
        excess = finals[name] / finals["bfloat16"] - 1
        print(f"{name:12}{finals[name]:14.4f}{excess:+16.2%}", flush=True)
    plot(curves, options.plot)
    print(f"The curves are in {options.plot}")


if __name__ == "__main__":
    main()
