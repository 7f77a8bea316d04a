"""Runs a pretrained ResNet in 8 bits from layer to layer, and compares it with float32."""

import argparse
import timeit

import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from transformers import ResNetForImageClassification

import fewbits as fb


def crops(count, side):
    """Returns random squares of scikit-learn's two photographs, as the model expects them."""
    photos, found = [torch.tensor(x).permute(2, 0, 1) for x in load_sample_images().images], []
    for index in range(count):
        top, left = torch.randint(128, ()), torch.randint(340, ())
        square = photos[index % 2][None, :, top : top + 300, left : left + 300] / 255
        found.append(F.interpolate(square, side, mode="bilinear", antialias=True))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((torch.cat(found) - mean) / std).contiguous(memory_format=torch.channels_last)


def in_8_bits(model, samples):
    """Returns a function that classifies images. The samples set each layer's scale."""
    fb.nn.fold(model)
    ranges = {}
    hooks = [
        module.register_forward_hook(lambda m, _, y: ranges.update({m: y.abs().max().item()}))
        for module in model.modules()
        if hasattr(module, "convolution") or hasattr(module, "shortcut")
    ]
    model(samples)
    for hook in hooks:
        hook.remove()
    fb.nn.convert(model.resnet, "int8:row")

    def convolve(layer, x, relu=True, residual=None, block=None):
        """One kernel adds the bias and the residual, applies ReLU and quantizes."""
        conv = layer.convolution
        return fb.conv2d(
            *(x, conv.weight, conv.bias, conv.stride, conv.padding),
            residual=residual,
            activation="relu" if relu else None,
            out_scheme="uint8" if relu else "int8",
            out_scale=ranges[block or layer] / (255 if relu else 127),
        )

    def classify(images):
        stem = model.resnet.embedder
        x = stem.pooler(convolve(stem.embedder, fb.quantize(images, "int8", scale=2.7 / 127)))
        for stage in model.resnet.encoder.stages:
            for block in stage.layers:
                residual = convolve(block.shortcut, x, False) if block.shortcut in ranges else x
                for layer in block.layer[:-1]:
                    x = convolve(layer, x)
                x = convolve(block.layer[-1], x, residual=residual, block=block)
        return model.classifier(model.resnet.pooler(x))

    return classify


def timed(classify, images):
    """Returns the logits, and the least milliseconds that they took."""
    seconds = timeit.repeat(lambda: classify(images).sum().item(), number=1, repeat=3)
    return classify(images), min(seconds) * 1e3


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="microsoft/resnet-50", help="A hub's name, or a folder.")
parser.add_argument("--batch", type=int, default=32, help="Compare on this many crops.")
parser.add_argument("--side", type=int, default=224, help="Make each crop this many pixels wide.")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = ResNetForImageClassification.from_pretrained(options.model)
model.to(options.device, memory_format=torch.channels_last)
samples, images = (crops(options.batch, options.side).to(options.device) for _ in range(2))
exact, slow = timed(lambda x: model(x).logits, images)
logits, fast = timed(in_8_bits(model, samples), images)

matches = logits.argmax(1) == exact.argmax(1)
centred = [each - each.mean(1, keepdim=True) for each in (logits, exact)]
print(f"The same top class as float32: {matches.sum()} of {len(images)}")
print(f"Correlation of the logits: {F.cosine_similarity(*centred).mean():.4f}")
print(f"float32 (torch): {slow:.1f} ms; int8: {fast:.1f} ms; {slow / fast:.2f}x")
