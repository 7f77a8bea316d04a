"""Times forward and backward passes beside torch's, for one Linear and for models."""

import importlib.util
import sys
from collections.abc import Iterator

import torch

from .._runtime.timing import Side
from .._tensor import fake_quantize
from ..nn import Linear
from .harness import Result, cold_copies, compare
from .models import training as blocks
from .models.resnet import RESNET_50

DEVICES = ("cpu", "cuda")
# The first scheme is for the activations and the weights, and the second for the gradients.
_FP8, _INT8 = ("e4m3:row", "e5m2:row"), ("int8:row", "int8:row")


def run(device: str) -> Iterator[Result]:
    side, dtype = (1024, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    for schemes in (_FP8, _INT8):
        yield from _rows(schemes, side, dtype, device)
    if device == "cpu":
        return
    if not importlib.util.find_spec("transformers"):
        print("Its models are left out: `pip install transformers` adds them", file=sys.stderr)
        return
    yield from blocks.rows(device)
    yield from blocks.expert_rows(device)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield from blocks.resnet_rows(device, RESNET_50)


def _rows(schemes: tuple[str, str], side: int, dtype: torch.dtype, device: str) -> Iterator[Result]:
    copies = cold_copies(3 * side * side * dtype.itemsize)
    plain = [torch.nn.Linear(side, side, False, device, dtype) for _ in range(copies)]
    ours = [
        Linear.from_float(layer, activations=schemes[0], weights=schemes[0], gradients=schemes[1])
        for layer in plain
    ]
    data = torch.randn(copies, 2, side, side, device=device, dtype=dtype)

    def passes(layer: torch.nn.Module, index: int) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad():
            x = data[index, 0].detach().requires_grad_()
            y = layer(x)
            return y, *torch.autograd.grad(y, (x, *layer.parameters()), data[index, 1])

    def is_right() -> bool:
        (x, gradient), w = data[0], plain[0].weight
        operands = (
            (x, w, schemes[0]),
            (gradient, w.t(), schemes[1]),
            (gradient.t(), x.t(), schemes[1]),
        )
        pairs = zip(passes(ours[0], 0), operands, strict=True)
        return all(_is_product(y, *each, schemes[0]) for y, each in pairs)

    work = f"Linear, {schemes[0]}, {side}^3"
    yield compare(
        work,
        Side("fewbits", lambda index: passes(ours[index], index)),
        [Side(f"nn.Linear, {dtype}", lambda index: passes(plain[index], index))],
        device=device,
        check=is_right,
        copies=copies,
    )
    if device == "cpu":
        yield blocks.statistics_row(work, ours[0], lambda: passes(ours[0], 0), device)


def _is_product(y: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *schemes: str) -> bool:
    """Checks about 64 rows against float64. The bound allows for a bfloat16 result."""
    step = len(y) // 64 | 1
    a, b = (
        fake_quantize(x, scheme, out_dtype=torch.float64)
        for x, scheme in zip((a[::step], b), schemes, strict=True)
    )
    expected = a @ b.t()
    return bool(((y[::step] - expected).abs() <= (expected.abs() + expected.std()) * 2**-8).all())
