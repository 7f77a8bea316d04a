"""Trains one small network on handwritten digits in six ways, and plots the curves.

Every product, forward and backward, runs on quantized operands. In the fixed-point runs the
weights themselves have 8 bits too, so most updates are under half a step: rounding to nearest
drops them, and stochastic rounding keeps them on average.

The data is scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import fewbits as fb

FIXED = {"weights": "fixed8.6", "activations": "fixed8.4", "gradients": "fixed8.7"}
STOCHASTIC_GRADIENTS = {"gradient_rounding": "stochastic"}

# Each run has the keywords of its layers, and those of its optimizer.
RUNS = {
    "float32": ({}, {}),
    "HiF8": ({"weights": "hif8", "activations": "hif8", "gradients": "hif8"}, {}),
    "fp8": ({"weights": "e4m3:row", "activations": "e4m3:row", "gradients": "e5m2:row"}, {}),
    "MXFP4": (
        {"weights": "mxfp4", "activations": "mxfp4", "gradients": "mxfp4:rceil"}
        | STOCHASTIC_GRADIENTS,
        {},
    ),
    "fixed 8, nearest": (FIXED, {"weights": "fixed8.6", "weight_rounding": "nearest_even"}),
    "fixed 8, stochastic": (
        FIXED | STOCHASTIC_GRADIENTS,
        {"weights": "fixed8.6"},
    ),
}
BATCH, LEARNING_RATE, HELD_OUT = 64, 0.1, 360


def train(layers, updates, images, labels, epochs):
    """Returns the training loss and the held-out accuracy after each epoch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        fb.nn.Linear(64, 64, **layers), torch.nn.ReLU(), fb.nn.Linear(64, 10, **layers)
    ).to(images.device)
    # The loss is a sum and not a mean, which keeps gradients within fixed point's range.
    sgd = torch.optim.SGD(model.parameters(), LEARNING_RATE / BATCH)
    optimizer = fb.optim.Quantized(sgd, **updates)
    shuffler, losses, accuracies = torch.Generator().manual_seed(0), [], []
    for _ in range(epochs):
        order = HELD_OUT + torch.randperm(len(images) - HELD_OUT, generator=shuffler)
        for batch in order.split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch], reduction="sum").backward()
            optimizer.step()
        with torch.no_grad():
            scores = model(images)
        losses.append(F.cross_entropy(scores[HELD_OUT:], labels[HELD_OUT:]).item())
        accuracies.append(100 * (scores.argmax(1) == labels)[:HELD_OUT].float().mean().item())
    return losses, accuracies


def plot(curves, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, (losses, accuracies) in curves.items():
        epochs, style = range(1, len(losses) + 1), "--" if name.startswith("fixed") else "-"
        left.semilogy(epochs, losses, style)
        right.plot(epochs, accuracies, style, label=name)
    left.set(xlabel="epoch", ylabel="training loss")
    right.set(xlabel="epoch", ylabel="held-out accuracy, %")
    right.legend(loc="center right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", default="digits.png", help="Save the curves in this file.")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")

    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    images = (torch.tensor(pixels, dtype=torch.float32) / 16)[order].to(arguments.device)
    labels = torch.tensor(digits)[order].to(arguments.device)

    curves = {}
    print(f"{'':22}{'training loss':>14}{'held-out accuracy':>19}")
    for name, (layers, updates) in RUNS.items():
        losses, accuracies = curves[name] = train(layers, updates, images, labels, arguments.epochs)
        print(f"{name:22}{losses[-1]:14.3f}{accuracies[-1]:18.1f}%", flush=True)
    plot(curves, arguments.plot)
    print(f"The curves are in {arguments.plot}")


if __name__ == "__main__":
    main()
