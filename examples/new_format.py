"""Invents a number format, and runs a layer of a pretrained model with it.

python examples/new_format.py [HUB_NAME_OR_FILE]
"""

import sys

import torch
from quickstart import layers_of

import fewbits as fb

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
weights, origin = layers_of(model)
weight = max(weights, key=torch.numel).to(device, torch.bfloat16)
print(f"A {tuple(weight.shape)} layer of {origin}, on {device}.")

# Fit 16 values to this layer by k-means. Each value moves to the mean of the weights nearest to it,
# and a weight counts by the square of its block's scale.
blocks = weight.float().reshape(-1, 64)[::8]
scales = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30).expand_as(blocks).flatten()
samples, counts = blocks.flatten() / scales, scales**2
values = torch.linspace(-1, 1, 16, device=device)
for _ in range(100):
    nearest = torch.bucketize(samples, (values[1:] + values[:-1]) / 2)
    totals = torch.bincount(nearest, counts, 16)
    means = torch.bincount(nearest, counts * samples, 16) / totals
    values[1:-1] = means.where(totals > 0, values)[1:-1]
fitted = fb.Scheme(fb.Table(values.tolist()), 64)

x = torch.randn(64, weight.shape[1], dtype=torch.bfloat16, device=device)
expected = x.float() @ weight.float().t()
for name, scheme in [("int4:64", "int4:64"), ("nf4", "nf4"), ("fitted", fitted)]:
    packed = fb.quantize(weight, scheme)
    error = (fb.linear(x, packed) - expected).norm() / expected.norm()
    print(f"{name:8} {8 * packed.nbytes / weight.numel():.2f} bits a weight, error {error:.2%}")
print(fb.explain(fb.linear, x[:1], packed))
