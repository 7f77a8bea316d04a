"""Error-compensated rounding (GPTQ: Frantar and others, 2022), for any scheme.

Columns are rounded one at a time, those with the largest inputs first, and each one's error is
spread over the rest by the inverse of the inputs' second moments. The scales are chosen beforehand,
so the result has the ordinary layout, whatever the blocks are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..._formats import Scheme
from ..._quant import Given, Packing, eager, factors_of, packing_of, recipe_of
from ..._tensor import QuantizedTensor
from .._layers import kinds
from .._layers.products import Window

_LEAST_DAMPING, _MOST_DAMPING = 0.01, 1.0
_COLUMNS_PER_PANEL = 128
# A factor under 1 clips a block. One over 1 suits floats, whose largest steps are at the top.
_STRETCHES = (0.96, 0.92, 0.88, 0.82, 0.75, 1.06, 1.2, 1.5)
# This rounds the column with a given index.
_Round = Callable[[int, torch.Tensor], torch.Tensor]


class _Scales(NamedTuple):
    scale: torch.Tensor | None
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None

    @classmethod
    def of(cls, q: QuantizedTensor) -> "_Scales":
        return cls(q.scale, q.zero_point, q.global_scale)


class Moments:
    """The sum of x^T x over a layer's `input_rows`: (groups, inputs, inputs)."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.total, self.samples = rows.mT @ rows, _count(rows)

    def add(self, rows: torch.Tensor) -> None:
        self.total.baddbmm_(rows.mT, rows)
        self.samples += _count(rows)

    def damped(self) -> torch.Tensor:
        """Returns the moments scaled to a mean diagonal of 1, with damping added to the diagonal.

        The damping is the count of inputs over the count of samples. With few samples the usual 1%
        fits their noise: on 4,096 tokens it left the widest layers of a 135M model worse on other
        text than rounding to nearest does.
        """
        inputs = self.total.shape[-1]
        mean = self.total.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        scaled = self.total / mean.clamp_min(torch.finfo(mean.dtype).tiny)
        damping = min(max(inputs / max(int(self.samples), 1), _LEAST_DAMPING), _MOST_DAMPING)
        scaled.diagonal(dim1=1, dim2=2).add_(damping)
        return scaled


def _count(rows: torch.Tensor) -> torch.Tensor:
    """Counts the samples. A row of zeros, which is what padding has become, is not one."""
    return rows.any(2).any(0).sum()


def input_rows(x: torch.Tensor, window: Window | None) -> torch.Tensor:
    """Returns what each row of the weight is multiplied with: (groups, samples, inputs)."""
    x = x.float()
    if window is None:
        return x.reshape(1, -1, x.shape[-1])
    axes = len(window.size)

    def for_each_axis(steps: int | Sequence[int]) -> list[int]:
        listed = [steps] if isinstance(steps, int) else list(steps)
        return listed * (axes // len(listed))

    dilations = for_each_axis(window.dilation)
    reaches = [(size - 1) * step for size, step in zip(window.size, dilations, strict=True)]
    if isinstance(window.padding, str):
        totals = reaches if window.padding == "same" else [0] * axes
    else:
        totals = [2 * side for side in for_each_axis(window.padding)]
    ends = [(total // 2, total - total // 2) for total in totals]
    x, strides = x.reshape(-1, *x.shape[-1 - axes :]), for_each_axis(window.stride)
    if window.output_padding is not None:
        # It equals a convolution with the mirrored filter, over pixels with zeros between them.
        x, strides = _spaced(x, strides), [1] * axes
        extras = zip(reaches, ends, for_each_axis(window.output_padding), strict=True)
        ends = [(reach - start, reach - end + extra) for reach, (start, end), extra in extras]
    x = F.pad(x, [side for pair in reversed(ends) for side in pair])
    steps = zip(reaches, strides, dilations, strict=True)
    for axis, (reach, stride, dilation) in enumerate(steps, 2):
        x = x.unfold(axis, reach + 1, stride)[..., ::dilation]
    if window.is_transposed():
        x = x.flip(list(range(-axes, 0)))
    # This turns (samples, channels, *positions, *window) into (rows, channels, *window).
    patches = x.movedim(1, 1 + axes).flatten(0, axes)
    return patches.reshape(len(patches), window.groups, -1).transpose(0, 1)


def _spaced(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns a batch of images with their pixels that far apart, and zeros between them."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    spaced = x.new_zeros(*x.shape[:2], *sizes)
    spaced[tuple(slice(None, None, stride) for stride in (1, 1, *strides))] = x
    return spaced


def _swapped(x: torch.Tensor, kind: kinds.Kind, groups: int) -> torch.Tensor:
    """Swaps each group's inputs and outputs, if the kind has its inputs first. It undoes itself."""
    if not kind.has_inputs_first:
        return x
    return x.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def rounded(
    weight: torch.Tensor,
    kind: kinds.Kind,
    packing: Packing,
    moments: torch.Tensor,
    global_scale: torch.Tensor | None,
) -> QuantizedTensor:
    """Returns the packed weight. `moments` are damped, and `global_scale` may be given."""
    values, own = weight.data.float(), packing.unrotated
    groups = len(moments)
    if (axis := packing.rotated_axis) is not None:
        values = eager.rotated(values, packing.scheme, axis, torch.float32)
        if axis == int(not kind.has_inputs_first):
            moments = _rotated(moments, packing.scheme, values.shape[axis])
    energies = moments.diagonal(dim1=1, dim2=2)
    order = energies.sum(0).argsort(descending=True, stable=True)
    upright = _swapped(values, kind, groups).shape

    def as_columns(x: torch.Tensor) -> torch.Tensor:
        """Returns `x` as (inputs, groups, outputs), with the inputs in the order of rounding."""
        matrix = _swapped(x, kind, groups).flatten(1)
        return matrix.t()[order].contiguous().unflatten(1, (groups, -1))

    def as_weight(columns: torch.Tensor) -> torch.Tensor:
        by_input = columns.flatten(1)[order.argsort()]
        return _swapped(by_input.t().reshape(upright), kind, groups)

    def spread(grid: torch.Tensor | None) -> torch.Tensor | None:
        return None if grid is None else as_columns(_for_each_element(grid.float(), own))

    columns, factor = as_columns(values), _inverse_factor(moments[:, order][:, :, order])
    if own.scheme._is_simple:
        scales = _best_scales(values, own, _importance(energies, upright, kind), global_scale)
        steps = scales.scale
        if steps is not None and scales.global_scale is not None:
            steps = steps.float() * scales.global_scale
        _compensate(columns, factor, _under(own.scheme, spread(steps), spread(scales.zero_point)))
        buffers = kinds.packed(as_weight(columns), own, *scales)._buffers
    else:
        # Such a scheme takes no given scales, so it keeps its own, and only the codes are replaced.
        buffers = kinds.packed(values, own, global_scale=global_scale)._buffers
        levels = _Levels(own.scheme, *map(spread, factors_of(own, buffers)))
        _compensate(columns, factor, levels.nearest)
        cast = packing_of(Scheme(own.scheme.element), own.shape, own.order)
        codes = kinds.packed(as_weight(levels.quotients(slice(None), columns)), cast)._codes
        buffers = buffers._replace(codes=codes)
    return QuantizedTensor(packing, buffers, weight.dtype)


def _rotated(moments: torch.Tensor, scheme: Scheme, channels: int) -> torch.Tensor:
    """Returns the moments of the inputs after a rotation of their channels."""
    split = moments.unflatten(2, (channels, -1)).unflatten(1, (channels, -1))
    for axis in (1, 3):
        split = eager.rotated(split, scheme, axis, torch.float32)
    return split.reshape(moments.shape)


def _under(scheme: Scheme, steps: torch.Tensor | None, zero_points: torch.Tensor | None) -> _Round:
    """Returns a function that rounds a column under these scales, which are laid out as columns."""
    block = None if steps is None else 1
    recipe = recipe_of(Scheme(scheme.element, block, zero_point=scheme.zero_point))

    def nearest(at: int, column: torch.Tensor) -> torch.Tensor:
        step, zero_point = (None if grid is None else grid[at] for grid in (steps, zero_points))
        return eager.fake_quantize(column, recipe, Given(step, zero_point), torch.float32)[0]

    return nearest


class _Levels:
    """Has the products of a scheme's levels, laid out as columns."""

    def __init__(self, scheme: Scheme, *factors: torch.Tensor | None) -> None:
        scale, bias, zero_point = factors
        assert scale is not None
        self.cast, self.scale = recipe_of(Scheme(scheme.element)), scale
        self.bias = torch.zeros_like(scale) if bias is None else bias
        if zero_point is not None:
            self.bias = -zero_point * scale

    def quotients(self, at: int | slice, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.bias[at]) / self.scale[at]).nan_to_num()

    def nearest(self, at: int, column: torch.Tensor) -> torch.Tensor:
        values, _ = eager.fake_quantize(
            self.quotients(at, column), self.cast, Given(), torch.float32
        )
        return values.mul_(self.scale[at]).add_(self.bias[at])


def _importance(energies: torch.Tensor, upright: torch.Size, kind: kinds.Kind) -> torch.Tensor:
    """Returns the importance of each element's error: the mean square of its input.

    `upright` is the weight's shape with its outputs first.
    """
    if (groups := len(energies)) > 1:
        energies = energies.repeat_interleave(upright[0] // groups, 0)
    return _swapped(energies.reshape(-1, *upright[1:]), kind, groups)


def _best_scales(
    values: torch.Tensor,
    packing: Packing,
    importance: torch.Tensor,
    global_scale: torch.Tensor | None,
) -> _Scales:
    """Tries the scales of stretched copies, and gives each block those with the least error."""
    nearest = kinds.packed(values, packing, global_scale=global_scale)
    scale, zero_point, global_scale = _Scales.of(nearest)
    scheme = packing.scheme
    # A rule or a target says which scale the user wants, unless the rule asks for a search.
    if scale is None or (scheme.rule != "mse" and (scheme.rule or scheme.target)):
        return _Scales(scale, zero_point, global_scale)

    def errors(q: QuantizedTensor) -> torch.Tensor:
        return _block_sums(q.dequantize().sub_(values).square_().mul_(importance), packing)

    least, scale = errors(nearest), scale.float()
    for stretch in _STRETCHES:
        tried = _Scales.of(kinds.packed(values * stretch, packing, global_scale=global_scale))
        found = errors(kinds.packed(values, packing, *tried))
        is_better, least = found < least, torch.minimum(found, least)
        assert tried.scale is not None
        scale = torch.where(is_better, tried.scale.float(), scale)
        if zero_point is not None and tried.zero_point is not None:
            zero_point = torch.where(is_better, tried.zero_point, zero_point)
    return _Scales(scale, zero_point, global_scale)


def _block_sums(values: torch.Tensor, packing: Packing) -> torch.Tensor:
    for axis, (count, extent) in enumerate(zip(packing.grid, packing.block_shape, strict=True)):
        extent = min(extent, values.shape[axis])
        if short := count * extent - values.shape[axis]:
            values = F.pad(values, (*(0, 0) * (values.dim() - 1 - axis), 0, short))
        if extent > 1:
            values = values.unflatten(axis, (count, extent)).sum(axis + 1)
    return values


def _for_each_element(grid: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Repeats each block's value for every element of that block."""
    for axis, (size, extent) in enumerate(zip(packing.shape, packing.block_shape, strict=True)):
        if extent > 1:
            grid = grid.index_select(axis, torch.arange(size, device=grid.device) // extent)
    return grid


def _inverse_factor(moments: torch.Tensor) -> torch.Tensor:
    """Returns the upper Cholesky factor of the inverse, with each row divided by its diagonal."""
    identity = torch.eye(moments.shape[-1], device=moments.device)
    # Factoring with both axes reversed gives U's inverse, which saves inverting the moments.
    lower, failures = torch.linalg.cholesky_ex(moments.flip(1, 2))
    if failures.any():
        # Rounding in float32 has outweighed the damping.
        lower = torch.linalg.cholesky(moments.flip(1, 2) + identity)
    upper = torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
    return upper / upper.diagonal(dim1=1, dim2=2)[..., None]


def _compensate(columns: torch.Tensor, factor: torch.Tensor, nearest: _Round) -> None:
    """Leaves in each column the values that it had when its turn came."""
    spreads = factor.permute(1, 2, 0).unsqueeze(-1)  # (from, to, groups, 1)
    for start in range(0, len(columns), _COLUMNS_PER_PANEL):
        end = min(start + _COLUMNS_PER_PANEL, len(columns))
        errors = torch.empty_like(columns[start:end])
        for at in range(start, end):
            column, error = columns[at], errors[at - start]
            torch.sub(column, nearest(at, column), out=error)
            columns[at + 1 : end].addcmul_(spreads[at, at + 1 : end], error, value=-1)
        later = torch.bmm(factor[:, start:end, end:].mT, errors.transpose(0, 1))
        columns[end:] -= later.transpose(0, 1)
