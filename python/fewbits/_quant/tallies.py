"""Counts what a quantizer has clipped and flushed to zero, and its error.

A tally is a float64 vector on the data's device, to which each call adds. On a GPU, the kernel for
a training layer's forms adds to it by itself. The CPU has a pass for that, and torch's operators
take the rest. A count that cannot be known becomes NaN.
"""

import functools
import math
from collections.abc import Callable

import torch

from .._formats import Format, Scheme
from .._native import quant
from . import eager
from .blocks import spread
from .memory import is_readable
from .packing import Buffers, Packing, memory_order
from .portable import factors_of
from .recipe import Given, as_stored, recipe_of

Tensor = torch.Tensor
# These are in the order of quant::Tally.
TALLY_FIELDS = ("clipped", "flushed", "signal", "noise", "elements")
_CLIPPED, _FLUSHED, _ELEMENTS = map(TALLY_FIELDS.index, ("clipped", "flushed", "elements"))

# A meter is a number in a CPU tensor, so that compiled code takes it as an input and layers can
# share that code. Each open one has a function here, which gives its tallies on a device.
open_meters: dict[int, Callable[[torch.device], Tensor]] = {}


def tallies_of(meter: Tensor | None, device: torch.device) -> Tensor | None:
    """Returns a row for each of the meter's slots, or None if it is closed or there is none."""
    find = None if meter is None else open_meters.get(meter.tolist()[0])
    return None if find is None else find(device)


def with_padding(meter: Tensor, rows: int, padded_rows: int) -> Tensor:
    """Returns the meter for operands in which only `rows` of `padded_rows` are data."""
    return torch.cat([meter, meter.new_full((1,), rows), meter.new_full((1,), padded_rows)])


def without_padding(meter: Tensor) -> Tensor:
    return meter[:1]


def drop_padding(tally: Tensor, meter: Tensor, elements: int) -> None:
    """Takes the padding out of the count of an operand's elements. Zeros add to nothing else."""
    if elements and len(meter) > 1:
        _, rows, padded_rows = meter.tolist()
        tally[_ELEMENTS].sub_(elements // padded_rows * (padded_rows - rows))


def new_tallies(slots: int, device: torch.device) -> Tensor:
    return torch.zeros(slots, len(TALLY_FIELDS), dtype=torch.float64, device=device)


@functools.lru_cache(maxsize=256)
def unclipped(element: Format, rounding: str | None) -> tuple[float, float]:
    """Returns the least and the greatest float32 that round to within the format's range."""
    rounding = None if rounding == "stochastic" else rounding
    recipe, ends = recipe_of(Scheme(element), rounding, "saturate", True), []
    for sign in (-1, 1):
        # Magnitudes sort as their bits do, so each round finds one more byte.
        bits = 0
        for shift in (24, 16, 8, 0):
            tried = (bits + (torch.arange(256, device="cpu") << shift)).clamp(max=0x7F7FFFFF)
            x = sign * tried.int().view(torch.float32)
            _, mask = eager.fake_quantize(x, recipe, Given(), torch.float64, with_mask=True)
            assert mask is not None
            last = max(mask.logical_not().nonzero().flatten().tolist(), default=0)
            bits = int(tried[last])
        ends.append(float(x[last]))
    return ends[0], ends[1]


def _suits_cpu_pass(x: Tensor) -> bool:
    return x.is_cpu and x.dtype != torch.float64 and is_readable(x)


def _sums_of_values(x: Tensor, y: Tensor) -> Tensor:
    """Returns a tally in which nothing was clipped."""
    order = memory_order(y)
    if x.numel() and _suits_cpu_pass(x) and _suits_cpu_pass(y):
        dense = (each.permute(order).contiguous() for each in (x, y))
        return torch.tensor(quant.tally_values(*dense), dtype=torch.float64, device=x.device)
    wide = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    flushed = ((y == 0) & (x != 0)).count_nonzero()
    signal = torch.linalg.vector_norm(x, dtype=torch.float64).square()
    noise = torch.linalg.vector_norm(y.to(wide) - x, dtype=torch.float64).square()
    return torch.stack(
        [signal.new_zeros(()), flushed, signal, noise, signal.new_full((), x.numel())]
    )


def count_values(
    tally: Tensor, x: Tensor, y: Tensor, clipped: Tensor | None, is_rotated: bool = False
) -> None:
    """Adds the rounding of x to y. `clipped` is a mask, and a rotation hides y's zeros."""
    sums = _sums_of_values(x, y)
    sums[_CLIPPED].add_(math.nan if clipped is None else clipped.count_nonzero())
    if is_rotated:
        sums[_FLUSHED].fill_(math.nan)
    tally += sums


def count_codes(
    tally: Tensor, x: Tensor, packing: Packing, buffers: Buffers, rounding: str | None
) -> None:
    """Adds the quantizing of x to these buffers."""
    if not x.numel():
        return
    if (axis := packing.rotated_axis) is not None:
        x = eager.rotated(x.float(), packing.scheme, axis, torch.float32)
    packing, (lowest, highest) = packing.unrotated, unclipped(packing.scheme.element, rounding)
    recipe = recipe_of(as_stored(packing.scheme))
    if _suits_cpu_pass(x) and packing.scheme._is_simple and not recipe.element.needs_double:
        dense = x.permute(packing.order).contiguous()
        sums = quant.tally_codes(recipe.native, packing.blocking, dense, buffers, (lowest, highest))
        tally += tally.new_tensor(sums)
        return
    x = quotients = x.to(torch.promote_types(x.dtype, torch.float32))
    if packing.scheme.block is not None:
        axes = tuple(zip(packing.shape, packing.block_shape, strict=True))
        scale, bias, zero = (
            None if each is None else spread(each, axes).view(x.shape)
            for each in factors_of(packing, buffers)
        )
        assert scale is not None
        quotients = (x if bias is None else x - bias) / scale.where(scale != 0, math.inf)
        quotients = quotients if zero is None else quotients + zero
    clipped = (quotients < lowest) | (quotients > highest)
    count_values(tally, x, eager.dequantize(packing, buffers, x.dtype), clipped)
