"""The scheme of a layer's input, its static scales, and their place in a state dict."""

import json
import weakref
from collections.abc import Mapping, MutableMapping
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from ..._formats import (
    Format,
    Int,
    Scheme,
    changed,
    for_whole_tensor,
    scheme as parse,
    with_finest_block,
)
from ..._ops import Product
from ..._quant import PROPAGATE, Numbers, has_nan, narrowing_scale
from ..._quant.scheme_arguments import completed
from ..._runtime import is_compiling, is_intercepted, parse_object
from ..._tensor import QuantizedTensor
from ..._tensor.counting import counted, fake_quantize_counted
from ..._tensor.quantize import quantize
from ...conv._convolution import CONV1D, CONV2D, CONV3D, TRANSPOSED1D, TRANSPOSED2D, TRANSPOSED3D
from ...gemm._matmul import LINEAR
from .products import Window

CHILD = "input_quantizer"
# This follows a layer's name in a state dict.
STATE_SUFFIX = f"{CHILD}._extra_state"
STATE_VERSION = 1
_SCALES = ("scale", "zero_point", "global_scale")
# These are the products that layers run, each with its count of spatial axes.
_PRODUCTS = (
    (0, LINEAR),
    *enumerate((CONV1D, CONV2D, CONV3D), 1),
    *enumerate((TRANSPOSED1D, TRANSPOSED2D, TRANSPOSED3D), 1),
)


def product_of(window: Window | None) -> Product:
    """Returns the product that a layer with this window runs."""
    return _PRODUCTS[_place_of(window)][1]


def _place_of(window: Window | None) -> int:
    return 0 if window is None else len(window.size) + (3 if window.is_transposed() else 0)


class InputQuantizer(nn.Module):
    """A scheme for a layer's input, and whichever of its scales are static.

    The scales are no buffers, so that `.to(dtype)` leaves them alone. An eager call passes them as
    numbers. Compiled code takes them as tensors, so that layers can share it.
    """

    # `statistics` sets this. Products then leave the quantizing to `codes`, which counts.
    meter: torch.Tensor | None = None

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self._device = torch.device("cpu")
        self.configure(scheme, {})

    def configure(self, scheme: Scheme, static: Mapping[str, float]) -> None:
        self._scheme, self._static = scheme, dict(static)
        # A NaN scale is the only way to show NaN in a format that has no code for it.
        needs_scale = scheme.block is None and not has_nan(scheme.element)
        given = {"scale": 1.0} if needs_scale else self._static
        if given.get("zero_point") == 0 and _is_unsigned(scheme.element):
            # That holds after a ReLU. The codes are the same without it, and kernels are quicker.
            given, scheme = {"scale": given["scale"]}, changed(scheme, zero_point=False)
        self._numbers = tuple(given.get(name) for name in _SCALES)
        if "scale" in given and scheme.block in (None, "tensor"):
            # Each row gets the one scale, so that NaN in one leaves the others as they are.
            scheme = changed(scheme, block="row")
        self._shared = _shared_scales(self._numbers, self._device)
        self._tensors = self._shared.tensors
        # Each product has one form for an input with no batch axis, and one for an input with it.
        self._products = [
            [
                product.configured(
                    in_scheme=str(_turned(scheme, axes, is_batched)), in_overflow=PROPAGATE
                )
                for is_batched in (False, True)
            ]
            for axes, product in _PRODUCTS
        ]
        # Dynamo guards text far sooner than an object that many layers share.
        self._texts = tuple(each.in_scheme for pair in self._products for each in pair)

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @scheme.setter
    def scheme(self, scheme: Scheme | str) -> None:
        if (new := completed(parse(scheme), "input_quantizer.scheme")) != self._scheme:
            self.configure(new, {})

    @property
    def static(self) -> Mapping[str, float]:
        return MappingProxyType(self._static)

    @property
    def can_be_static(self) -> bool:
        """The ends of an input say nothing of its range after a rotation."""
        return not self.scheme.rotation and (self._has_one_scale or self.scheme.global_scale)

    @property
    def _has_one_scale(self) -> bool:
        return self.scheme.block == "tensor" and self.scheme._is_simple

    def calibrate(self, ends: torch.Tensor) -> None:
        """Takes the scales that the scheme gives to a tensor with these least and greatest."""
        # Two values say nothing of the error on the rest.
        rule = None if self.scheme.rule == "mse" else self.scheme.rule
        q = quantize(ends.float().cpu(), for_whole_tensor(changed(self.scheme, rule=rule)))
        names = _SCALES if self._has_one_scale else ("global_scale",)
        found = {name: getattr(q, name) for name in names}
        self.configure(self.scheme, {k: v.item() for k, v in found.items() if v is not None})

    def product_for(self, x: torch.Tensor, window: Window | None) -> Product:
        """Returns the product of a layer with this window, which quantizes x first."""
        if window is None:
            return self._products[0][0]
        return self._products[_place_of(window)][1 if x.dim() > len(window.size) + 1 else 0]

    def fields_for(self, x: torch.Tensor, window: Window | None) -> dict[str, object]:
        """Returns the fields that `product_for` sets."""
        is_batched = window is not None and x.dim() > len(window.size) + 1
        text = self._texts[2 * _place_of(window) + (1 if is_batched else 0)]
        return {"in_scheme": text, "in_overflow": PROPAGATE}

    def scales_for(self, x: torch.Tensor) -> tuple[Numbers, ...]:
        """Returns the scale, the zero point and the global scale. Only static ones are set."""
        if is_compiling():
            return tuple(None if each is None else each.to(x.device) for each in self._tensors)
        return self._numbers

    def quantized(self, x: torch.Tensor, window: Window | None, as_codes: bool) -> torch.Tensor:
        if isinstance(x, QuantizedTensor):
            return x
        # Codes would cut the gradient.
        if as_codes and not (x.requires_grad and torch.is_grad_enabled()):
            return self.codes(x, window)
        scale, zero_point, global_scale = self.scales_for(x)
        text = str(self.product_for(x, window).in_scheme)
        if scale is None:
            scale = narrowing_scale(text, x.dtype, PROPAGATE)
        scales = scale, zero_point, global_scale
        return fake_quantize_counted(x, text, self.meter, 0, scales=scales, overflow=PROPAGATE)

    def codes(self, x: torch.Tensor, window: Window | None) -> torch.Tensor:
        """Returns x packed, as a product's own call would pack it."""
        scale, zero_point, global_scale = self.scales_for(x)
        q = quantize(
            x,
            str(self.product_for(x, window).in_scheme),
            scale=scale,
            zero_point=zero_point,
            global_scale=global_scale,
            overflow=PROPAGATE,
        )
        return q if self.meter is None else counted(x, q, self.meter, 0)

    def get_extra_state(self) -> torch.Tensor:
        return state_of(self.scheme, self._static)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.configure(*parse_state(state))

    def extra_repr(self) -> str:
        return ", ".join([str(self.scheme), *(f"{k}={v:.6g}" for k, v in self.static.items())])

    def follow(self, device: torch.device) -> None:
        """Keeps the scales on the device of the layer's weight."""
        if device.type != "meta" and device != self._device:
            self._device = device
            self.configure(self._scheme, self._static)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in _DERIVED}
        return state | {"scheme": self._scheme, "static": self._static}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in ("scheme", "static")})
        self._device = torch.device("cpu")
        self.configure(state["scheme"], state["static"])


_DERIVED = (
    "_scheme",
    "_static",
    "_numbers",
    "_shared",
    "_tensors",
    "_products",
    "_texts",
    "_device",
    "meter",
)


class _SharedScales:
    def __init__(self, numbers: tuple[float | None, ...], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensors = tuple(
                None if each is None else torch.tensor(each, dtype=_dtype_of(each), device=device)
                for each in numbers
            )


_scales_in_use: MutableMapping[str, _SharedScales] = weakref.WeakValueDictionary()


def _shared_scales(numbers: tuple[float | None, ...], device: torch.device) -> _SharedScales:
    """Gives equal scales the same tensors, by which a compiler knows that they are equal."""
    if is_intercepted():
        return _SharedScales(numbers, device)
    return _scales_in_use.setdefault(repr((numbers, device)), _SharedScales(numbers, device))


def _is_unsigned(element: Format) -> bool:
    return isinstance(element, Int) and not element.signed


def _dtype_of(number: float) -> torch.dtype:
    """An integer zero point is stored otherwise than a float one."""
    return torch.float32 if isinstance(number, float) else torch.int64


def _turned(scheme: Scheme, window_axes: int, is_batched: bool) -> Scheme:
    """Returns the scheme on the axes of a convolution's input."""
    if not window_axes:
        return scheme
    # A window spans pixels, so only a scale for the whole sample can leave the sum.
    sample = "axis0" if is_batched else "tensor"
    block = sample if scheme.block == "row" else scheme.block
    return with_finest_block(scheme, block, -1 - window_axes)


def state_of(scheme: Scheme, static: dict[str, float]) -> torch.Tensor:
    """Returns JSON as bytes, since a checkpoint holds only tensors."""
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


def child_of(attribute: str) -> str:
    """Returns the name of a weight's quantizer in its layer. Stacked experts have two."""
    return CHILD if attribute == "weight" else f"{attribute}_{CHILD}"


def state_name(weight_name: str) -> str:
    """Returns the key of a weight's quantizer in a state dict."""
    layer, dot, attribute = weight_name.rpartition(".")
    return f"{layer}{dot}{child_of(attribute)}._extra_state"


def weight_name(state_name: str) -> str:
    """Undoes `state_name`."""
    start = state_name.removesuffix(STATE_SUFFIX)
    return start[:-1] if start.endswith("_") else f"{start}weight"


def quantizer_of(layer: nn.Module, attribute: str = "weight") -> InputQuantizer | None:
    found = layer._modules.get(child_of(attribute))
    return found if isinstance(found, InputQuantizer) else None
