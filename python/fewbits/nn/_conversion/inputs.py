"""Quantizes what a layer is called with."""

import json
from typing import Any

import torch
from torch import nn

from ..._files.container import parse_object
from ..._grammar import scheme as parse
from ..._quantize import fake_quantize, quantize
from ..._schemes import Scheme, changed
from ..._tensor import QuantizedTensor
from .layers import PackedLinear
from .weights import CONVOLUTIONS

CHILD = "input_quantizer"
# Follows a layer's name in a state_dict.
STATE_SUFFIX = f"{CHILD}._extra_state"
STATE_VERSION = 1
_SCALES = ("scale", "zero_point", "global_scale")


class InputQuantizer(nn.Module):
    """A scheme for a layer's input, and whichever of its scales are static.

    Those are Python numbers: `.to(dtype)` leaves them alone, and a call reads no memory for them.
    """

    def __init__(self, scheme: Scheme, window_axes: int, takes_codes: bool) -> None:
        super().__init__()
        self.window_axes, self.takes_codes = window_axes, takes_codes
        self.is_paused = False
        self.configure(scheme, {})

    def configure(self, scheme: Scheme, static: dict[str, float]) -> None:
        self.scheme, self.static = scheme, static
        self.batched = self.unbatched = scheme
        if self.window_axes and scheme.block == "row":
            # A window spans pixels, so only a scale for the whole sample can leave the sum.
            self.batched = changed(scheme, block="axis0", along=-1)
            self.unbatched = changed(scheme, block="tensor", along=-1)
        elif self.window_axes and isinstance(scheme.block, int):
            self.batched = self.unbatched = changed(scheme, along=-1 - self.window_axes)

    @property
    def can_be_static(self) -> bool:
        return self.scheme.block == "tensor" or self.scheme.global_scale

    def calibrate(self, ends: torch.Tensor) -> None:
        """Takes the scales that the scheme gives to a tensor with these least and greatest."""
        # Two values say nothing of the error on the rest.
        rule = None if self.scheme.rule == "mse" else self.scheme.rule
        q = quantize(ends.float().cpu(), changed(self.scheme, block="tensor", along=-1, rule=rule))
        names = _SCALES if self.scheme.block == "tensor" else ("global_scale",)
        found = {name: getattr(q, name) for name in names}
        self.configure(self.scheme, {k: v.item() for k, v in found.items() if v is not None})

    def quantized(self, x: torch.Tensor, as_codes: bool) -> torch.Tensor:
        if self.is_paused or isinstance(x, QuantizedTensor):
            return x
        scheme = self.batched if x.dim() > self.window_axes + 1 else self.unbatched
        # Codes would cut the gradient.
        if as_codes and self.takes_codes and not (x.requires_grad and torch.is_grad_enabled()):
            return quantize(x, scheme, **self.static)  # type: ignore[arg-type]
        return fake_quantize(x, scheme, **self.static)  # type: ignore[arg-type]

    def get_extra_state(self) -> torch.Tensor:
        return state_of(self.scheme, self.static)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.configure(*parse_state(state))

    def extra_repr(self) -> str:
        return ", ".join([str(self.scheme), *(f"{k}={v:.6g}" for k, v in self.static.items())])


def state_of(scheme: Scheme, static: dict[str, float]) -> torch.Tensor:
    """JSON as bytes, since a checkpoint holds only tensors."""
    text = json.dumps({"version": STATE_VERSION, "scheme": str(scheme), **static})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def parse_state(state: torch.Tensor) -> tuple[Scheme, dict[str, float]]:
    what = "the state of an input quantizer"
    if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8 or state.dim() != 1:
        raise ValueError(f"{what} is not a row of bytes")
    fields = parse_object(bytes(state.tolist()), what)
    if fields.get("version") != STATE_VERSION:
        raise ValueError(
            f"{what} has version {fields.get('version')!r:.20}, and this fewbits reads version "
            f"{STATE_VERSION}: upgrade fewbits"
        )
    static = {name: fields[name] for name in _SCALES if name in fields}
    for name, value in static.items():
        is_number = type(value) in (int, float) and abs(value) <= torch.finfo(torch.float32).max
        if not is_number or (value < 0 and name != "zero_point"):
            raise ValueError(f"{what} has the impossible {name} {value!r:.40}")
    return parse(str(fields.get("scheme"))), static


def quantizer_of(layer: nn.Module) -> InputQuantizer | None:
    found = layer._modules.get(CHILD)
    return found if isinstance(found, InputQuantizer) else None


def attach(layer: nn.Module, scheme: Scheme) -> InputQuantizer:
    """One that the layer has already keeps its static scales, if the scheme is the same."""
    quantizer = quantizer_of(layer)
    if quantizer is None:
        window_axes = len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else 0
        quantizer = InputQuantizer(scheme, window_axes, _takes_codes(layer))
        layer.add_module(CHILD, quantizer.train(layer.training))
        layer.register_forward_pre_hook(_quantize_input, with_kwargs=True)
    elif quantizer.scheme != scheme:
        quantizer.configure(scheme, {})
    return quantizer


def _takes_codes(layer: nn.Module) -> bool:
    """A forward of someone else's may do anything with its input, so it gets rounded floats."""
    forward = type(layer).forward
    if isinstance(layer, CONVOLUTIONS):
        is_torchs = forward in [kind.forward for kind in CONVOLUTIONS]
        return is_torchs and layer.padding_mode == "zeros"
    return (
        forward in (nn.Linear.forward, PackedLinear.forward)
        or forward.__qualname__ == "Conv1D.forward"
    )


def first_argument(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
    return arguments[0] if arguments else next(iter(keywords.values()))


def _quantize_input(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    is_packed = isinstance(layer._parameters["weight"], QuantizedTensor)
    x = layer._modules[CHILD].quantized(first_argument(arguments, keywords), is_packed)
    if arguments:
        return (x, *arguments[1:]), keywords
    return arguments, {**keywords, next(iter(keywords)): x}
