"""The quantizing that is part of a product: that of its input, and that of its result."""

import dataclasses
import re

import torch

from .._formats import Int, Scheme, scheme as parse, storable_range
from .._native import gemm_call
from .._quant import (
    RANDOM_BITS,
    Buffers,
    Given,
    Packing,
    Recipe,
    Shape,
    checked_recipe,
    eager,
    for_kernels,
    implied_scheme,
    record_kernels,
)
from .._tensor import QuantizedTensor
from .call import Call

_SCALES = ("scale", "zero_point", "global_scale")
_LARGEST_FLOAT = torch.finfo(torch.float32).max


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Says how one tensor of a call is quantized. The native module reads it too."""

    function: str
    prefix: str  # The call's fields for its scales begin with this: "in_" or "out_".
    recipe: Recipe
    packing: Packing
    dtype: torch.dtype  # This is the type of the floats that are quantized.
    given: Given  # It has 0 in the place of each scale that calls give.

    @staticmethod
    def of(
        x: torch.Tensor, scheme: str, overflow: str | None, function: str, prefix: str, call: Call
    ) -> "Quantization":
        # Only the shape, strides and dtype of x are read.
        given = _given(call, prefix)
        scales = given.scale, given.zero_point, given.global_scale
        implied = implied_scheme(function, parse(scheme), *scales, prefix)
        recipe = checked_recipe(
            function, implied, None, overflow, RANDOM_BITS, given.scale is not None
        )
        present = Given._make([*(None if each is None else 0 for each in scales), 0, 0])
        packing = eager.packing_for(x, recipe, given)
        return Quantization(function, prefix, recipe, packing, x.dtype, present)

    def in_order(self, order: tuple[int, ...]) -> "Quantization":
        return dataclasses.replace(self, packing=self.packing.in_order(order))

    def with_rows(self, leading: Shape) -> "Quantization":
        packing = self.packing.with_rows(leading)
        return Quantization(
            self.function, self.prefix, self.recipe, packing, self.dtype, self.given
        )

    @property
    def reads_values(self) -> bool:
        """Says whether any scale or zero point must be worked out from the values."""
        scheme = self.packing.scheme
        lacks_zero_point = bool(scheme.zero_point) and self.given.zero_point is None
        derives = self.given.scale is None or lacks_zero_point or not is_encodable(scheme)
        return scheme.block is not None and derives

    @property
    def has_plain_row_scales(self) -> bool:
        """Says whether rows lie end to end, and each takes one scale from its largest magnitude."""
        packing, scheme = self.packing, self.packing.scheme
        return (
            is_encodable(scheme)
            and not (scheme.zero_point or scheme.global_scale or scheme.rule == "mse")
            and self.given.scale is None
            and scheme.block is not None
            and packing.order == tuple(range(len(packing.shape)))
            and packing.extents == (*[1] * (len(packing.shape) - 1), None)
        )

    @property
    def sample(self) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu")

    @property
    def zero_point_range(self) -> tuple[float, float]:
        element = self.packing.scheme.element
        if isinstance(element, Int) and not self.packing.float_zero_points:
            return storable_range(element.bits, element.signed)
        return -_LARGEST_FLOAT, _LARGEST_FLOAT

    def laid_out(self, call: Call) -> Given:
        """Checks the call's scales, and returns them as kernels take them."""
        return for_kernels(self.function, self.packing, _given(call, self.prefix), self.prefix)

    def with_scales_laid_out(self, call: Call) -> Call:
        given = self.laid_out(call)
        return call.changed({self.prefix + name: getattr(given, name) for name in _SCALES})

    def quantize(self, x: torch.Tensor, call: Call, dtype: torch.dtype) -> QuantizedTensor:
        """Returns the codes of x, as a tensor that stands for values of `dtype`."""
        # This only gives a wrong scale the name that the caller knows it by.
        self.laid_out(call)
        buffers = self.packing.allocate(x.device)
        if not x.is_meta:
            eager.quantize(x, self.recipe, _given(call, self.prefix), self.packing, buffers)
        return QuantizedTensor(self.packing, buffers, dtype)

    def store_scales(self, call: Call, buffers: Buffers) -> None:
        eager.store_scales(self.packing, self.laid_out(call), buffers)

    def launches(self, purpose: str, on_gpu: bool, only_scales: bool = False) -> list[str]:
        """Returns what `explain` lists for it."""
        if not on_gpu or 0 in self.packing.shape:
            return [purpose]
        if is_encodable(self.packing.scheme):
            sources = gemm_call.quantizing_sources(self, only_scales)
        else:
            # Kernels depend on the shape, but nothing is read or written while they are recorded.
            cpu, present = torch.device("cpu"), self.given.global_scale
            x = eager.empty_dense(self.packing, self.dtype, cpu)
            with record_kernels() as sources:
                given = Given(global_scale=None if present is None else 1.0)
                eager.quantize(x, self.recipe, given, self.packing, self.packing.allocate(cpu))
        return [f"{re.findall(r'fewbits_[a-z_]+', source)[-1]}: {purpose}" for source in sources]


def is_encodable(scheme: Scheme) -> bool:
    """Says whether an epilogue can write the scheme's codes, given its scales."""
    return scheme._is_elementwise


def _given(call: Call, prefix: str) -> Given:
    return Given(**{name: getattr(call, prefix + name) for name in _SCALES})
