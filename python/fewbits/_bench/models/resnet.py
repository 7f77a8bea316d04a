"""Times transformers' ResNet in calibrated int8 against floats. Both sides are compiled."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._runtime.timing import Side, time_sides
from ..._torch.backend import QUANTIZED_RESIDUALS
from ...nn import calibrate, convert
from ..harness import Result, against, require
from .checks import are_close

RESNET_50 = {"depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048], "num_labels": 1000}
BATCH, SIDE = {"cpu": 8, "cuda": 128}, 224


def rows(config: Mapping[str, Any], device: str) -> Iterator[Result]:
    import transformers

    dtype = torch.float16 if device == "cuda" else torch.float32
    layout: Any = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    images = torch.randn(BATCH[device], 3, SIDE, SIDE).to(**layout)
    floats = transformers.ResNetForImageClassification(transformers.ResNetConfig(**config))
    _fit_norms(floats.to(**layout), images)
    model = copy.deepcopy(floats)
    convert(model, "int8:row", "uint8:zp")
    calibrate(model, [images])

    sides = [_side(str(dtype).removeprefix("torch."), torch.compile(floats), images)]
    for work in ("", ", 8-bit residuals"):
        options: dict[str, Any] = {QUANTIZED_RESIDUALS: bool(work)}
        fast = torch.compile(model, backend="fewbits", fullgraph=True, options=options)
        sides.append(_side(f"ResNet in int8{work}", fast, images))
        require(are_close(fast(images).logits, floats(images).logits, 0.1), sides[-1].name)
    peer, *ours = time_sides(sides, "cpu")
    for side, seconds in zip(sides[1:], ours, strict=True):
        yield against(side.name, seconds, sides[0].name, peer)


def _fit_norms(model: Any, images: torch.Tensor) -> None:
    """Makes random weights as tame as trained ones, so that rounding errors do not explode."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.fill_(0.2 if name.endswith("layer.2.normalization") else 1.0)
    model.train()(images)
    model.eval().requires_grad_(False)


def _side(name: str, model: Any, images: torch.Tensor) -> Side:
    return Side(name, lambda _: model(images).logits.cpu())
