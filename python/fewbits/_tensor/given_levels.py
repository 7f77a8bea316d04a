"""Stores levels whose numbers are given, and not derived from values."""

from collections.abc import Sequence

import torch

from .._formats import F32, Format, Int, Level, Scheme, changed
from .._quant import (
    Buffers,
    Given,
    Grid,
    Numbers,
    Packing,
    as_tensor,
    operators,
    packing_of,
    recipe_of,
)
from .._runtime import needs_dispatcher
from .tensor import QuantizedTensor


def with_levels(
    packing: Packing,
    codes: torch.Tensor,
    levels: Sequence[Numbers],
    zero_point: Numbers,
    global_scale: Numbers,
) -> Buffers:
    """`levels` has the numbers of each level of scales, and then of each level of biases."""
    if packing.scheme._is_simple:
        given_scale = levels[0] if levels else None
        return operators.with_scales(packing, codes, Given(given_scale, zero_point, global_scale))
    given = [*levels, *[zero_point] * bool(packing.scheme.zero_point)]
    streams = {
        grid.buffer: _cast(_laid_out(numbers, grid, packing, codes.device), grid.format)
        for grid, numbers in zip(packing.grids, given, strict=True)
    }
    top = as_tensor(global_scale, codes.device)
    if top is not None and top.numel() != 1:
        raise ValueError(f"from_codes: global_scale has {top.numel()} entries, not 1")
    global_bytes = None if top is None else top.detach().float().reshape(1).view(torch.uint8)
    return packing.assemble(codes, streams, global_bytes)


def without_shared_levels(q: QuantizedTensor) -> QuantizedTensor:
    """Returns the same values, with each level for the whole tensor folded into a finer one."""
    old = q.scheme
    levels, scales = _folded(old.levels, q.scales)
    bias_levels, biases = _folded(old.bias_levels, q.biases)
    if (levels, bias_levels) == (old.levels, old.bias_levels):
        return q
    # A simple scheme takes no negative scale.
    rule = levels[0].rule or (None if old._is_simple else "lstsq")
    scheme = changed(
        old,
        block=levels[0].block,
        scale_format=levels[0].format,
        rule=rule,
        upper_levels=levels[1:],
        global_scale=False,
        bias_levels=bias_levels,
    )
    packing = packing_of(scheme, q.shape, q._packing.order, q._packing.float_zero_points)
    buffers = with_levels(packing, q._codes, [*scales, *biases], q.zero_point, None)
    return QuantizedTensor(packing, buffers, q.dtype)


def _folded(
    levels: tuple[Level, ...], numbers: tuple[torch.Tensor, ...]
) -> tuple[tuple[Level, ...], tuple[torch.Tensor, ...]]:
    if not levels or levels[-1].block != "tensor":
        return levels, numbers
    if len(levels) == 1:
        return (Level("row", levels[0].format, levels[0].rule),), numbers
    product = numbers[-2].float() * numbers[-1].float().reshape(())
    return _folded((*levels[:-2], Level(levels[-2].block, F32)), (*numbers[:-2], product))


def _cast(values: torch.Tensor, format: Format) -> torch.Tensor:
    return operators.quantize(values, recipe_of(Scheme(format)), Given())[1].codes


def _laid_out(numbers: Numbers, grid: Grid, packing: Packing, device: torch.device) -> torch.Tensor:
    """Checks a level's numbers, and returns one for each block in the order of memory."""
    values = as_tensor(numbers, device)
    assert values is not None
    level = f"the level {grid.buffer!r} of {packing.scheme}"
    is_misshapen = values.dim() == len(grid.shape) and values.shape != grid.shape
    if values.numel() != 1 and (values.numel() != grid.blocks or is_misshapen):
        raise ValueError(
            f"from_codes: {level} needs 1 entry or {grid.blocks}, for the blocks {grid.shape}, but "
            f"has the shape {tuple(values.shape)}"
        )
    values, least, most = values.detach().float(), grid.format.min, grid.format.max
    # These checks would synchronise a GPU, so there such a number is rounded to the format.
    if values.is_cpu and not needs_dispatcher(values):
        if ((values < least) | (values > most)).any():
            raise ValueError(f"from_codes: {level} has an entry outside {least:g} to {most:g}")
        if isinstance(grid.format, Int) and (values != values.round()).any():
            raise ValueError(f"from_codes: {level} has an entry that is not a whole number")
    shaped = (
        values.reshape(()).expand(grid.shape) if values.numel() == 1 else values.reshape(grid.shape)
    )
    return shaped.permute(packing.order).reshape(grid.blocks).contiguous()
