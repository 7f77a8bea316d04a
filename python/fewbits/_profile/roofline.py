"""Measures a device's two ceilings: its memory's bandwidth, and its speed of multiplying."""

import functools
import re

import torch
import torch.nn.functional as F

from .._bench.harness import COLD_BYTES, copy_sides
from .._ops import Kernel
from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from ..gemm._functional import linear

# A square product with this side keeps the whole device busy.
SIDES = {"cpu": 1536, "cuda": 8192}
_INSTRUCTION = re.compile(r"mma[\w.]*\.m\d+n\d+k\d+(?:\.row\.col)?\.[sf]32\.(\w+)")
_MATH_OF_OPERAND = {
    **{"s8": "int8", "u8": "int8", "e4m3": "fp8", "e5m2": "fp8"},
    **{"bf16": "bfloat16", "f16": "float16"},
}
_SCHEMES = {"int8": "int8:row", "int16": "int16:row", "fp8": "e4m3:row"}


def math_of(kernel: Kernel) -> str:
    """Returns the type in which a kernel multiplies, which may not be that of its operands."""
    if kernel.name.startswith("float64"):
        return "float64"
    if kernel.source is not None:
        found = _INSTRUCTION.search(kernel.source)
        return _MATH_OF_OPERAND[found[1]] if found else "float32"
    found = re.search(r"int8|int16|bfloat16", kernel.name)
    return found[0] if found else "float32"


class Roofline:
    """Measures each ceiling when it is first needed, and keeps it.

    Attributes:
        peaks: the operations per second of each type that was asked for.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self.peaks: dict[str, float] = {}

    @functools.cached_property
    def bandwidth(self) -> float:
        """The bytes per second of the fastest of two copies and a sum, which only reads."""
        xs = [torch.ones(COLD_BYTES // 2, device=self._device) for _ in range(2)]
        size = xs[0].nbytes
        sides = [*copy_sides(xs, xs[::-1], 2 * size), Side("sum", lambda i: xs[i].sum(), size)]
        return self._fastest(sides, len(xs))

    def peak(self, math: str) -> float:
        """Returns the operations per second of a large product: ours, or torch's if faster."""
        if math not in self.peaks:
            self.peaks[math] = self._fastest(self._products(math), 1)
        return self.peaks[math]

    def _fastest(self, sides: list[Side], copies: int) -> float:
        pairs = zip(sides, time_sides(sides, self._device, copies), strict=True)
        return max(side.amount / seconds for side, seconds in pairs)

    def _products(self, math: str) -> list[Side]:
        side, generator = SIDES[self._device], torch.Generator(self._device).manual_seed(0)
        dtype = torch.bfloat16 if math in _SCHEMES else getattr(torch, math)
        x, w = torch.randn(2, side, side, dtype=dtype, device=self._device, generator=generator)
        amount = 2.0 * side**3
        if math in _SCHEMES:
            qx, qw = (quantize(each, _SCHEMES[math]) for each in (x, w))
            return [Side("ours", lambda _: linear(qx, qw, fast_accum=math == "fp8"), amount)]
        theirs = Side("torch", lambda _: F.linear(x, w), amount)
        # On a GPU our float32 product uses tensor cores, which a float32 kernel does not.
        if (math, self._device) == ("float32", "cuda"):
            return [theirs]
        return [theirs, Side("ours", lambda _: linear(x, w), amount)]
