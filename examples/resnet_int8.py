"""Runs a pretrained ResNet in 8 bits from layer to layer, and compares it with float32.

python examples/resnet_int8.py [--model HUB_NAME_OR_FILE] [--images FILE ...] [--batch N]
"""

import argparse
import os
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import fewbits as fb

LAST = torch.channels_last
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def load_weights(model):
    """Returns a state dict with torchvision's names, and where it came from."""
    try:
        if os.path.isfile(model):
            return fb.load(model), model
        from huggingface_hub import hf_hub_download

        return fb.load(hf_hub_download(model, "model.safetensors")), model
    except Exception as error:
        print(f"{model} could not be loaded ({type(error).__name__}: {str(error)[:120]}).")
        return stand_in(), "a seeded random stand-in, not a real model"


def stand_in():
    """Returns random weights for a ResNet with one block in each stage."""
    generator = torch.Generator().manual_seed(0)
    state = {"fc.weight": torch.randn(1000, 512, generator=generator), "fc.bias": torch.zeros(1000)}
    layers, channels = {"conv1": (64, 3, 7)}, 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        block = f"layer{stage}.0"
        layers |= {f"{block}.conv1": (width, channels, 3), f"{block}.conv2": (width, width, 3)}
        layers[f"{block}.downsample.0"], channels = (width, channels, 1), width
    for name, (filters, channels, taps) in layers.items():
        weight = torch.randn(filters, channels, taps, taps, generator=generator)
        state[f"{name}.weight"] = weight / (channels * taps * taps) ** 0.5
        for part, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{norm_of(name)}.{part}"] = torch.full((filters,), float(value))
    return state


def norm_of(name):
    return name.replace("conv", "bn").replace("downsample.0", "downsample.1")


def fold_norms(state, device):
    """Returns each convolution's weight and bias, with the batch norm after it folded in."""
    layers = {}
    for key, weight in state.items():
        if weight.dim() == 4:
            name = key.removesuffix(".weight")
            gain, shift, mean, variance = (
                state[f"{norm_of(name)}.{part}"]
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            factor = gain / (variance + 1e-5).sqrt()
            weight = (weight * factor[:, None, None, None]).to(device, memory_format=LAST)
            layers[name] = weight, (shift - mean * factor).to(device)
    return layers


class Float32:
    """Runs torch's own kernels. While `ranges` is a dict, it notes each layer's largest result."""

    def __init__(self, layers):
        self.layers, self.ranges = layers, None

    def enter(self, images):
        return images

    def convolve(self, name, x, stride, residual=None, relu=True):
        weight, bias = self.layers[name]
        y = F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)
        y = y if residual is None else y.add_(residual)
        y = y.relu_() if relu else y
        if self.ranges is not None:
            self.ranges[name] = y.abs().max().item()
        return y

    def pool(self, x):
        return F.max_pool2d(x, 3, 2, 1)

    def leave(self, x):
        return x


class Int8:
    """Runs one kernel for each layer, which adds the bias and residual, and applies ReLU too."""

    def __init__(self, layers, ranges):
        self.ranges = ranges
        self.layers = {
            name: (fb.quantize(weight, "int8:axis0"), bias)
            for name, (weight, bias) in layers.items()
        }

    def enter(self, images):
        return fb.quantize(images, "int8", scale=2.7 / 127)

    def convolve(self, name, x, stride, residual=None, relu=True):
        weight, bias = self.layers[name]
        return fb.conv2d(
            *(x, weight, bias, stride, weight.shape[-1] // 2),
            residual=residual,
            activation="relu" if relu else None,
            out_scheme="uint8" if relu else "int8",
            out_scale=self.ranges[name] / (255 if relu else 127),
        )

    def pool(self, x):
        """Pools the codes. They are ordered as their values are, and none is below the padding."""
        codes = F.pad(x.codes(), (1, 1, 1, 1))
        rows = codes[:, :, :-2:2].maximum(codes[:, :, 1:-1:2]).maximum(codes[:, :, 2::2])
        codes = rows[..., :-2:2].maximum(rows[..., 1:-1:2]).maximum(rows[..., 2::2])
        return fb.from_codes(codes, "uint8", scale=x.scale)

    def leave(self, x):
        return x.dequantize()


def classify(net, head, images):
    x = net.pool(net.convolve("conv1", net.enter(images), 2))
    blocks = {tuple(name.split(".")[:2]) for name in net.layers if name != "conv1"}
    for stage, index in sorted(blocks, key=lambda block: (block[0], int(block[1]))):
        block, stride = f"{stage}.{index}", 2 if index == "0" and stage != "layer1" else 1
        shortcut = x
        if f"{block}.downsample.0" in net.layers:
            shortcut = net.convolve(f"{block}.downsample.0", x, stride, relu=False)
        names = [f"{block}.conv{i}" for i in (1, 2, 3) if f"{block}.conv{i}" in net.layers]
        for name in names[:-1]:
            x = net.convolve(name, x, stride if name == names[-2] else 1)
        x = net.convolve(names[-1], x, 1, shortcut)
    return F.linear(net.leave(x).mean((2, 3)), *head)


def load_pictures(paths):
    """Returns the pictures as (3, H, W) tensors from 0 to 1, and says where they came from."""
    try:
        if paths:
            from PIL import Image

            arrays, origin = (
                [np.array(Image.open(path).convert("RGB")) for path in paths],
                "your images",
            )
        else:
            from sklearn.datasets import load_sample_images

            arrays, origin = load_sample_images().images, "scikit-learn's two sample photographs"
    except (ImportError, OSError) as error:
        if paths:
            raise SystemExit(f"The images could not be read: {error}") from None
        noise = torch.rand(3, 48, 48, generator=torch.Generator().manual_seed(0))
        return [noise], "seeded noise, since scikit-learn or Pillow is missing"
    return [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays], origin


def crops(pictures, count, side, seed):
    generator, found = np.random.default_rng(seed), []
    for index in range(count):
        picture = pictures[index % len(pictures)]
        size = max(int(min(picture.shape[1:]) * generator.uniform(0.4, 1)), 1)
        top, left = (generator.integers(whole - size + 1) for whole in picture.shape[1:])
        crop = picture[None, :, top : top + size, left : left + size]
        found.append(F.interpolate(crop, (side, side), mode="bilinear", antialias=True))
    return ((torch.cat(found) - MEAN) / STD).contiguous(memory_format=LAST)


def seconds(net, head, images):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        classify(net, head, images).sum().item()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model",
        default="timm/resnet50.a1_in1k",
        help="Run this ResNet, which must have torchvision's names.",
    )
    parser.add_argument("--images", nargs="+", help="Take the crops from these pictures.")
    parser.add_argument("--batch", type=int, default=32, help="Compare on this many crops.")
    parser.add_argument(
        "--side", type=int, default=224, help="Make each crop this many pixels wide."
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.side) < 1:
        parser.error("--batch and --side must be at least 1")
    device = torch.device(arguments.device)

    state, origin = load_weights(arguments.model)
    if "conv1.weight" not in state or "fc.weight" not in state:
        raise SystemExit(f"{origin} is no ResNet with torchvision's names, such as conv1.weight")
    state = {name: tensor.float() for name, tensor in state.items()}
    layers, head = (
        fold_norms(state, device),
        [state[f"fc.{part}"].to(device) for part in ("weight", "bias")],
    )
    pictures, subject = load_pictures(arguments.images)
    samples, images = (
        crops(pictures, arguments.batch, arguments.side, seed).to(device) for seed in (0, 1)
    )

    plain = Float32(layers)
    plain.ranges = {}
    classify(plain, head, samples)
    quantized, plain.ranges = Int8(layers, plain.ranges), None
    exact, logits = (classify(net, head, images) for net in (plain, quantized))
    print(f"{len(layers)} convolutions of {origin}, on {device}.")
    print(f"{len(images)} crops of {subject}; other crops of the same set the scales.\n")
    matches = logits.topk(5).indices == exact.argmax(1, keepdim=True)
    print(f"The same top class as float32: {matches[:, 0].sum()} of {len(images)}")
    print(f"float32's top class in the top 5: {matches.sum()} of {len(images)}")
    centred = [each - each.mean(1, keepdim=True) for each in (logits, exact)]
    print(f"Correlation of the logits: {F.cosine_similarity(*centred).mean():.4f}")
    slow, fast = (seconds(net, head, images) for net in (plain, quantized))
    print(f"float32 (torch): {slow * 1e3:.1f} ms; int8: {fast * 1e3:.1f} ms; {slow / fast:.2f}x")
    text = fb.explain(fb.conv2d, quantized.enter(images), *quantized.layers["conv1"], 2, 3)
    print(f"\nThe first layer: {text}")


if __name__ == "__main__":
    main()
