"""Quantizes the layers of a pretrained model to several formats, and multiplies with them.

python examples/quickstart.py [--model HUB_NAME_OR_FILE] [--tokens N] [--device DEVICE]
"""

import argparse
import functools
import os
import statistics
import time

import torch
import torch.nn.functional as F

import fewbits as fb

# Each pair has the scheme of the activations, or None to leave them, and that of the weights.
SCHEME_PAIRS = [
    ("int8:row", "int8:row"),
    ("e4m3:row", "e4m3:row"),
    (None, "hif8:row"),
    (None, "mxfp6"),
    (None, "nvfp4"),
    (None, "int4:32:zp"),
    ("int8:32", "q4_0"),
    (None, fb.Scheme(fb.Table([-1, -0.6, -0.33, -0.1, 0.1, 0.33, 0.6, 1]), 32, rule="mse")),
]


def layers_of(model):
    """Returns the Linear weights of the model's first block, and where they came from."""
    try:
        if not os.path.isfile(model):
            from huggingface_hub import hf_hub_download

            tensors = fb.load(hf_hub_download(model, "model.safetensors"))
        else:
            tensors = fb.load(model)
    except Exception as error:
        print(f"{model} could not be loaded ({type(error).__name__}: {str(error)[:120]}).")
        generator = torch.Generator().manual_seed(0)
        shapes = [(576, 576), (192, 576), (1536, 576), (576, 1536)]
        weights = [torch.randn(shape, generator=generator) / 8 for shape in shapes]
        return weights, "a seeded random stand-in, not a real model"
    weights = [w for name, w in tensors.items() if w.dim() == 2 and ".0." in name]
    if not weights:
        raise SystemExit(f"{model} has no matrix whose name contains '.0.'")
    return weights, model


def seconds(work, device, runs=7):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def multiply_all(linear, inputs, weights):
    return [linear(x, w) for x, w in zip(inputs, weights, strict=True)]


def relative_error(outputs, exact):
    pairs = zip(outputs, exact, strict=True)
    return statistics.mean(((y.double() - z).norm() / z.norm()).item() for y, z in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, help="Multiply this many rows of activations.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tokens = arguments.tokens or (32768 if device.type == "cuda" else 512)

    weights, origin = layers_of(arguments.model)
    weights = [w.to(device, dtype) for w in weights]
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, w.shape[1], device=device, dtype=dtype) for w in weights]
    exact = multiply_all(lambda x, w: F.linear(x.double(), w.double()), inputs, weights)
    print(f"{len(weights)} layers of {origin}, by random tokens on {device}.")
    print("Times are of the products alone. Errors are against float64.\n")
    batches = f"{f'{tokens} tokens':>20}{'1 token':>20}"
    print(f"{'activations':13}{'weights':13}{'bits':>6}{'error':>9}{batches}")

    baselines = None
    for activations, scheme in [(None, None), *SCHEME_PAIRS]:
        linear = fb.linear if scheme else F.linear
        ws = [fb.quantize(w, scheme) if scheme else w for w in weights]
        times = []
        for rows, runs in ((tokens, 7), (1, 101)):
            xs = [fb.quantize(x[:rows], activations) if activations else x[:rows] for x in inputs]
            work = functools.partial(multiply_all, linear, xs, ws)
            if not times:
                error = relative_error(work(), exact)
            times.append(seconds(work, device, runs))
        baselines = baselines or times
        bits = 8 * sum(w.nbytes for w in ws) / sum(w.numel() for w in ws)
        names = [
            str(name or dtype).removeprefix("torch.").split("[")[0]
            for name in (activations, scheme)
        ]
        speeds = "".join(
            f"{taken * 1e3:9.2f} ms{baseline / taken:7.2f}x"
            for taken, baseline in zip(times, baselines, strict=True)
        )
        mark = "" if scheme else "  (torch)"
        print(f"{names[0]:13}{names[1]:13}{bits:6.2f}{error:9.2%}{speeds}{mark}")

    x, w = fb.quantize(inputs[0], "int8:row"), fb.quantize(weights[0], "int8:row")
    print(f"\nThe int8 kernel: {fb.explain(fb.linear, x, w)}")


if __name__ == "__main__":
    main()
